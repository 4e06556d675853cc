"""Render results and the form as HTML. htmltools escapes every string, so user input stays text."""

import base64
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from htmltools import Tag, TagAttrs, TagChild, tags
lazy from shiny import ui

from aipw_theory.exceptions import AipwTheoryError, WayOut, format_keywords
from aipw_theory.numerics.intervals import compute_z_critical
from aipw_theory.planning.alternatives import Options
from aipw_theory.planning.compare import Comparison
from aipw_theory.planning.recommendations import Advice
from aipw_theory.planning.tune import Tuning
from aipw_theory.report import variance as report
from aipw_theory.report.compare import build_comparison_columns, format_scheme, list_comparison_notes
from aipw_theory.report.option_syntax import format_command_options
from aipw_theory.report.tune import describe_learners, format_learner_code, list_tuning_caveats
from aipw_theory.theory.variance import MIN_SHRINKAGE, Alternative, Variance
from aipw_theory.utils.formatting import format_number, format_percent
from aipw_theory.web import fields, form
from aipw_theory.web.fields import FIELDS, HIDDEN, OPTIONS, Field

FIGURES = ("inflation", "coverage", "penalty", "power")
DOWNLOAD_LABELS = {"png": "Figure (PNG)", "csv": "Table (CSV)"}
_MAX_VISIBLE_NOTES = 3
_MIN_RELATIVE_BIAS = 1e-3  # In standard errors; a smaller bias changes no displayed digit.
_PURPOSE = (
    "For a treatment effect that is adjusted for many covariates, by AIPW (augmented inverse probability "
    "weighting) or double machine learning. Describe your study: no data are needed."
)
_SCHEMES = (
    "A scheme splits the rows between fitting the nuisance models and scoring. The variance is n times the "
    "squared standard error (SE), and the inflation is its ratio to the textbook formula's."
)
_STOPPED = (
    "The calculator has stopped, so these numbers no longer follow the fields. "
    "Start aipw-theory explore again, and reload: the address keeps your design."
)


def render_summary(result: Variance[float], reports_plug_in: bool, options: Options) -> TagChild:
    """Return the headline, the `options` that are defaults, and notes. Shrinkage, or else a bias, leads."""
    std_error = format_number(result.std_error, 3)
    lead: list[TagChild] = ["The true standard error is ", tags.strong(std_error), ". "]
    note = (
        f"The textbook formula, for few covariates, gives {format_number(result.classical_std_error, 3)}, "
        f"and its interval covers {format_percent(result.classical_coverage)}."
    )
    if abs(result.bias) > _MIN_RELATIVE_BIAS * (result.std_error or 0):
        bias, rmse = (tags.strong(format_number(value, 3)) for value in (result.bias, result.rmse))
        lead = ["The estimate has a bias of ", bias, ", and a root mean squared error of ", rmse, ". "]
        note = f"The true standard error is {std_error}."
    source = "software reports" if reports_plug_in else "aipw-theory estimate replaces with its own"
    interval = f"The usual 95% interval, which {source}, really covers "
    if result.is_spectral:
        width = 2 * compute_z_critical() * (result.plug_in_variance / (result.n or 1)) ** 0.5
        interval = f"The spectral method's 95% interval is {format_number(width, 3)} wide, and covers "
        note += f" {report.SPECTRAL_NOTE}"
    lead += [interval, tags.strong(format_percent(result.plug_in_coverage)), " of the time."]
    if result.has_unknown_bias:
        prompt = " The bias and the coverage depend on the true effect: give `effect` to see them."
        lead = [tags.strong(report.describe_shrinkage(result)), form.substitute_labels(prompt)]
        note = f"At an effect of 0, the true standard error is {std_error}."
        note += " The figures below are for that effect too."
    elif abs(result.shrinkage) >= MIN_SHRINKAGE:
        note += f" {report.describe_shrinkage(result)}"
    has_auto_lasso = result.lasso_is_auto or result.outcome_lasso_is_auto
    notes = [note, *report.list_basis_notes(result.basis, automatic_lasso=has_auto_lasso)]
    if result.monte_carlo_error:
        notes.append(report.describe_monte_carlo_error(result.monte_carlo_error))
    defaults = form.find_default_inputs(options)
    labels = [
        tags.label(form.format_setting(name, text), for_=f"{name}-field") for name, text in defaults.items()
    ]
    marks = tags.p(tags.b("Still at their defaults:"), *labels, class_="defaults") if labels else None
    headline = tags.div(
        _render_unsupported_warning(options), tags.p(*lead, class_="lead"), marks, class_="headline"
    )
    return [headline, render_reliability_warning(result), render_note(" ".join(notes))]


def render_other_grid(other: Alternative) -> Tag:
    """Return the coverage under the `other` grid of cross-validation, and the learner that uses that grid."""
    coverage = format_percent(other.plug_in_coverage)
    learner = report.GRID_LEARNERS[other.options["lasso_grid"]]
    setting = form.format_setting("lasso_grid", other.options["lasso_grid"])
    return tags.p(
        f"With “{setting}” it covers ", tags.strong(coverage), ". That grid is ", tags.code(learner)
    )


def render_advice(advice: Advice, options: Options) -> Tag:
    """Return a button that applies `advice` to `options`, beside its gain and cost."""
    text = tags.p(tags.b("Gain:"), f" {advice.gain}. ", tags.b("Cost:"), f" {advice.cost}.")
    button = _render_change_button(f"Use {advice.words}", advice.options, options)
    return tags.div(button, text, class_="advice")


def render_tuning(tuning: Tuning) -> TagChild:
    """Return the recommended penalties as scikit-learn code, and their caveats, as `tune` prints them."""
    caveats = tags.ul(*(tags.li(render_note(text)) for text in list_tuning_caveats(tuning)), class_="note")
    if "scheme" in tuning.advice.options:  # Its rows are for the present scheme.
        return caveats
    code = "\n".join(format_learner_code(tuning, tuning.rows[0]))
    return [render_note(describe_learners(tuning)), tags.pre(tags.code(code)), caveats]


def render_reliability_warning(result: Variance[float] | AipwTheoryError) -> Tag | None:
    """Return a warning if the asymptotic values in `result` may be inaccurate at its n."""
    if isinstance(result, AipwTheoryError) or result.reliability == "close":
        return None
    text = f"At {result.n:,} rows, {report.RELIABILITY_DESCRIPTIONS[result.reliability]}."
    return tags.p(text, class_="warning" if result.reliability == "unreliable" else "note")


def render_note(text: str) -> Tag:
    """Return `text` as small print."""
    return tags.p(form.substitute_labels(text), class_="note")


def render_collapsed_settings(options: Options) -> Tag | None:
    """Return a button that clears each of the `options` that is set in the collapsed section."""
    buttons = []
    for name, changes in form.find_collapsed_settings(options).items():
        setting = form.format_setting(name, options[name])
        buttons.append(render_button(f"{setting} ×", changes, f"Remove {setting}"))
    return tags.p("Also set: ", *buttons, class_="collapsed-settings") if buttons else None


def render_error(cause: str, suggestions: TagChild = None) -> Tag:
    """Return the `cause` of an error, and its rendered `suggestions`."""
    return tags.div(tags.p(form.substitute_labels(cause)), suggestions, class_="error")


def render_suggestions(suggestions: Sequence[WayOut], options: Options) -> Tag | None:
    """Return a list of `suggestions` for `options`, each as a button if the form has fields for it."""
    items = [
        tags.li(_render_change_button(suggestion.words, suggestion.options, options))
        if form.format_fields(suggestion.options)
        else tags.li(form.substitute_labels(suggestion.words))
        for suggestion in suggestions
    ]
    return tags.div(tags.p("Suggestions:"), tags.ul(*items), class_="suggestions") if items else None


def render_button(label: str, changes: Options, aria_label: str | None = None) -> Tag:
    """Return a button that writes `changes` to the fields."""
    texts = json.dumps(form.format_fields({**changes, **form.record_penalties(changes)}))
    style = "btn btn-sm btn-outline-primary"
    return tags.button(label, type="button", data_changes=texts, aria_label=aria_label, class_=style)


def render_scheme_table(comparison: Comparison, unsupported: Collection[str]) -> TagChild:
    """Return the table of `compare`, which marks the given scheme and those that are `unsupported`."""
    columns = {key: cells for key, cells in build_comparison_columns(comparison, brief=True).items() if cells}
    markers, rows = columns.pop(""), []
    for row, marker, name, *cells in zip(comparison.rows, markers, *columns.values(), strict=True):
        marker += " not in this software" * (name in unsupported)
        suffix = " (yours) " if row.is_given else " "
        header = tags.th(format_scheme(name), suffix, tags.small(marker), scope="row")
        rows.append(tags.tr(header, *map(tags.td, cells), class_="own" if row.is_given else None))
    head = tags.tr(*(tags.th(title, scope="col") for title in columns))
    table = tags.table(tags.thead(head), tags.tbody(*rows), class_="table table-sm")
    notes = [render_note(text) for text in list_comparison_notes(comparison)]
    return [table, tags.details(tags.summary("Notes"), notes) if len(notes) > _MAX_VISIBLE_NOTES else notes]


def render_svg(svg: bytes, description: str) -> Tag:
    """Return an image that embeds `svg`, with `description` as its alternative text."""
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    return tags.img(src=source, alt=f"{description} The figure's table can be downloaded below.")


def render_calls(function: str, options: Options) -> TagChild:
    """Return the command and the Python call that run `function` with `options`."""
    calls = format_command(function, options), f"aipw_theory.{function}({format_keywords(options)})"
    return [tags.pre(tags.code(call)) for call in calls]


def format_command(function: str, options: Options) -> str:
    """Return the command line that runs `function` with `options`."""
    return f"aipw-theory {function} {format_command_options(options)}"


def render_page(given: Mapping[str, str], tab: str | None) -> Tag:
    """Return the page before it has results, with the `given` texts in its fields and this `tab` open."""
    values = form.parse_fields(given)
    texts = form.format_fields({**form.add_selectors(values), **given})
    options = form.resolve_fields(values)
    if tab not in FIGURES:
        tab = "coverage" if form.uses_lasso(options) else "inflation"

    def render_groups(by_title: Mapping[str, tuple[Field, ...]]) -> list[Tag]:
        return [
            tags.fieldset(tags.legend(title), *(_render_field(field, texts) for field in group))
            for title, group in by_title.items()
        ]

    inputs = tags.form(
        *render_groups(fields.VISIBLE_GROUPS),
        tags.details(
            tags.summary("More options", tags.span(id="collapsed-count")),
            tags.small("A value here overrides the software's own."),
            *render_groups(fields.COLLAPSED_GROUPS),
        ),
        *(tags.input(type="hidden", name=key, value=texts.get(key, ""), data_field=key) for key in HIDDEN),
        id="design",
        autocomplete="off",
        data_state=json.dumps(form.build_form_state(options)),
    )
    tabs = [_render_tab(name, texts) for name in FIGURES]
    results = tags.main(
        _render_output("answer", {"aria-live": "polite"}),
        _render_output("grid"),
        _render_output("advice"),
        tags.section(
            tags.h2("The schemes side by side"),
            tags.p(_SCHEMES, class_="note"),
            _render_output("schemes"),
            ui.download_link("schemes_csv", DOWNLOAD_LABELS["csv"]),
        ),
        tags.section(ui.navset_underline(*tabs, selected=tab)),
        tags.section(tags.h2("The same numbers elsewhere"), _render_output("calls")),
    )
    return ui.page_fluid(
        ui.head_content(tags.link(rel="stylesheet", href="page.css"), tags.link(rel="icon", href="data:,")),
        ui.busy_indicators.use(spinners=False, pulse=False, fade=False),
        tags.p(_STOPPED, " ", tags.a("Reload", href=""), id="stopped", role="alert", hidden=True),
        tags.h1("Can you trust the usual confidence interval?"),
        tags.p(_PURPOSE, class_="purpose"),
        tags.div(inputs, results, class_="layout"),
        tags.script(src="page.js"),
        title="aipw-theory",
        lang="en",
    )


def _render_unsupported_warning(options: Options) -> Tag | None:
    if not (names := form.find_unsupported_options(options)):
        return None
    software, *settings = (f"“{form.format_setting(name, options[name])}”" for name in ("like", *names))
    return tags.p(f"{software} does not support {' or '.join(settings)}.", class_="warning")


def _render_output(name: str, *attributes: TagAttrs) -> Tag:
    """Return a container that page.js has the server fill. It takes the focus from a removed button."""
    return tags.div(*attributes, id=name, class_="part", tabindex="-1", aria_busy="true")


def _render_tab(name: str, texts: Mapping[str, str]) -> Any:
    inputs = [_render_field(field, texts) for field in fields.POWER_FIELDS] if name == "power" else []
    links = [ui.download_link(f"{name}_{suffix}", label) for suffix, label in DOWNLOAD_LABELS.items()]
    contents = tags.div(*inputs, class_="beside"), _render_output(name), tags.div(*links, class_="downloads")
    return ui.nav_panel(name.capitalize(), *contents, value=name)


def _render_field(field: Field, texts: Mapping[str, str]) -> Tag:
    name, text = field.name, texts.get(field.name, "")
    is_primary = FIELDS.get(name) is field  # Otherwise it repeats a field.
    hint = OPTIONS[name].description if field.hint is None else field.hint
    hint_id = f"{name}-hint-{is_primary:d}"
    attributes: dict[str, Any] = {
        "name": name if is_primary else None,
        "form": "design",
        "data_field": name,
        "id": f"{name}-field" if is_primary else None,
        "data_no_default": not field.shows_default,
        "data_shiny_no_bind_input": "",
        "aria_describedby": hint_id,
    }
    if field.choices is None:
        control = tags.input(type="text", value=text, class_="form-control", **attributes)
    else:
        choices = {text: text, **field.choices} if text not in field.choices else field.choices
        entries = (
            tags.option(label, value=value, selected=value == text) for value, label in choices.items()
        )
        control = tags.select(*entries, class_="form-select", **attributes)
    slider = None
    if field.slider:
        bounds: TagAttrs = dict(zip(("min", "max", "step"), field.slider, strict=True))
        label = f"{field.label} (slider)"
        slider = tags.input(bounds, type="range", data_field=name, aria_label=label, class_="form-range")
    return tags.div(
        tags.label(tags.span(field.label), control),
        slider,
        tags.small(form.substitute_labels(hint), id=hint_id),
        class_="field",
    )


def _render_change_button(label: str, changes: Options, options: Options) -> Tag:
    """Return a button that adds `changes` to `options`. `label` names any selected entry, but no number."""
    texts = form.format_fields(changes)
    names = [name for name, text in texts.items() if text and not FIELDS[name].choices]
    numbers = ", ".join(form.format_setting(name, texts[name]) for name in names)
    label = form.substitute_labels(label) + (f" — {numbers}" if numbers else "")
    return render_button(label, form.complete_changes(options, changes))
