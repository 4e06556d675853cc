// Keeps each part of the page, and the URL, up to date with the fields.
// Shiny's own inputs would wait 250 ms first.
const form = document.getElementById("design");
const answer = document.getElementById("answer"), calls = document.getElementById("calls");
const parts = [...document.querySelectorAll(".part")];
const controls = [...document.querySelectorAll("[data-field]")];
const DEBOUNCE_MS = 40, THROTTLE_MS = 120;
const shownQueries = new Map(); // For each part, the query string of the fields that it shows.
const advisedTexts = {}; // For each analysis, the texts that buttons wrote under "More options".
let analysis = getAnalysis(), state = JSON.parse(form.dataset.state);
let isConnected = false, answerDeadline = 0, requestTimer, urlTimer;

function getTexts() {
  return Object.fromEntries([...new FormData(form)].filter(([, text]) => text.trim()));
}

function getQuery() {
  return "?" + new URLSearchParams(getTexts());
}

function getAnalysis() {
  return ["like", "score", "adjustment"].map((name) => form.elements[name].value).join();
}

function updateUrl() {
  history.replaceState(null, "", `${getQuery()}&tab=${document.querySelector(".tab-pane.active").dataset.value}`);
}

// The server cancels every task that the latest request omits. The answer goes first, after its calls.
function requestParts() {
  const staleParts = parts.filter((part) => part.ariaBusy === "true" && !part.closest(".tab-pane:not(.active)"));
  const requested = staleParts.includes(answer) ? [calls, answer] : staleParts;
  if (requested.includes(answer)) answerDeadline = performance.now() + THROTTLE_MS;
  const widths = Object.fromEntries(requested.map((part) => [part.id, part.clientWidth]));
  Shiny.setInputValue("request", { query: getQuery(), texts: getTexts(), widths }, { priority: "event" });
}

// A pending answer has until its deadline, or a dragged slider would cancel every one.
function refreshParts() {
  const query = getQuery();
  analysis = getAnalysis();
  for (const part of parts) part.ariaBusy = shownQueries.get(part) !== query;
  clearTimeout(requestTimer);
  clearTimeout(urlTimer);
  const delay = answer.ariaBusy === "true" ? answerDeadline - performance.now() : DEBOUNCE_MS;
  if (isConnected) requestTimer = setTimeout(requestParts, delay);
  urlTimer = setTimeout(updateUrl, DEBOUNCE_MS);
}

function setFieldText(name, text, source) {
  for (const control of controls) {
    if (control.dataset.field === name && control !== source && control.type !== "range") control.value = text;
  }
}

// Advice is for one analysis. What its buttons wrote is cleared on leaving that, and restored on return.
function swapAdvisedTexts() {
  for (const [name, text] of Object.entries(advisedTexts[analysis] ?? {})) {
    if (form.elements[name].value === text) setFieldText(name, "");
    else delete advisedTexts[analysis][name];
  }
  for (const [name, text] of Object.entries(advisedTexts[getAnalysis()] ?? {})) {
    if (!form.elements[name].value) setFieldText(name, text);
  }
}

// Run `update`, and scroll so that the focused field stays at the same position in the viewport.
function anchorFocusedField(update) {
  const field = document.activeElement.closest(".field");
  if (!field) return update();
  const top = field.getBoundingClientRect().top;
  document.body.style.minHeight = `${document.body.offsetHeight}px`; // A shorter page would clamp the scroll.
  update();
  for (const scroller of form.contains(field) ? [form, window] : [window]) {
    scroller.scrollBy(0, field.getBoundingClientRect().top - top);
  }
  document.body.style.minHeight = `${scrollY + innerHeight}px`;
}

// `state` comes from build_form_state in form.py. The focused field stays visible, even while it is empty.
function applyState() {
  for (const control of controls.filter(({ type }) => type !== "hidden")) {
    const name = control.dataset.field, field = control.closest(".field");
    if (control.type === "range" && !control.matches(":active")) control.value = state.sliders[name];
    if (!("noDefault" in control.dataset)) control.placeholder = state.placeholders[name] ?? "";
    const hiddenNames = form.contains(field) ? state.hidden : state.hiddenPower;
    field.hidden = hiddenNames.includes(name) && !field.contains(document.activeElement);
  }
  document.getElementById("collapsed-count").textContent = state.collapsedCount ? ` (${state.collapsedCount} set)` : "";
}

applyState();
Shiny.addCustomMessageHandler("state", (latest) => {
  if (latest.query !== getQuery()) return;
  state = latest;
  anchorFocusedField(applyState);
});
Shiny.addCustomMessageHandler("part", ({ id, query, html }) => {
  const part = document.getElementById(id);
  if (shownQueries.get(part) === query) return;
  shownQueries.set(part, query);
  if (part.contains(document.activeElement)) part.focus({ preventScroll: true });
  anchorFocusedField(() => (part.innerHTML = html));
  part.ariaBusy = query !== getQuery();
  if (part !== answer) return;
  answerDeadline = 0;
  refreshParts();
});

// A choice and a button each add an entry to the history, so that Back undoes them.
document.addEventListener("input", ({ target }) => {
  if (target.matches("select")) history.pushState(null, "", location.href);
  if (analysis !== getAnalysis()) swapAdvisedTexts();
  setFieldText(target.dataset.field, target.value, target);
  refreshParts();
});
document.addEventListener("click", ({ target }) => {
  const part = target.closest(".part");
  if (!target.dataset.changes || part.ariaBusy === "true") return;
  updateUrl();
  history.pushState(null, "", location.href);
  const changes = Object.entries(JSON.parse(target.dataset.changes));
  for (const [name, text] of changes) setFieldText(name, text);
  const collapsed = changes.filter(([name]) => form.elements[name].closest("details"));
  advisedTexts[getAnalysis()] = { ...advisedTexts[getAnalysis()], ...Object.fromEntries(collapsed) };
  part.focus({ preventScroll: true }); // The button is about to be removed.
  refreshParts();
});
// An emptied field is hidden once it is left. Waiting for the click or the key to end moves nothing under them.
for (const type of ["click", "keyup"]) {
  document.addEventListener(type, () => {
    if (state.query === getQuery()) anchorFocusedField(applyState);
  });
}
form.addEventListener("submit", (event) => event.preventDefault());
addEventListener("popstate", () => {
  const texts = new URLSearchParams(location.search);
  for (const { dataset } of controls) setFieldText(dataset.field, texts.get(dataset.field) ?? "");
  [...document.querySelectorAll("[role=tab]")].find((tab) => tab.dataset.value === texts.get("tab"))?.click();
  refreshParts();
});

updateUrl();
$(document).on("shiny:sessioninitialized", () => {
  isConnected = true;
  refreshParts();
});
$(document).on("shown.bs.tab", () => {
  updateUrl();
  refreshParts();
});
$(document).on("shiny:disconnected", () => {
  isConnected = false;
  document.getElementById("stopped").hidden = false;
});
