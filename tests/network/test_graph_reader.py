import networkx
import numpy as np
import pandas as pd
import polars
import pytest
from scipy import sparse
from scipy.io import mmwrite

import aipw_theory as at
from aipw_theory import dependent
from aipw_theory.network.inputs import build_neighbourhoods


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("source,target\n1,2\n2,3\n3,01\n7,\n", {}),
        ("from,to\n1,2.0\n2,100000.0\n1e+05,4.0\n7,NA\n", {}),
        ("from,to\nNA,ZA\nZA,BW\nBW,ZM\nIS,\n", {}),
        ("1,2\n2,1\n1,2\n3,2\n01,3\n7,7\n", {}),
        ("\ufeffFriendships\r\n\r\nweight;From;To\r\n0,5;1;2\r\n;;\r\n1;2;3\r\n2;3;01\r\n1;7;\r\n", {}),
        ("# a comment\n1 2\n2   3\n\n3 01\n7\n", {}),
        ("person\tfriend\n1\t2\n2\t3\n3\t01\n", dict(n=5)),
        ('ann,bo\nbo,"cy, jr"\n"cy, jr",di\ned\n', {}),
        ("who,whom\nann,bo\nbo,cy\ncy,di\ned,\n", dict(header=True)),
    ],
)
def test_read_edges_accepts_common_dialects(tmp_path, text, options):
    (tmp_path / "edges.csv").write_bytes(text.encode())
    result = dependent.folds(graph=tmp_path / "edges.csv", **options)
    assert (result.n, result.degree, result.mean_neighbourhood) == (5, 1.2, 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("who,whom\nann,bo\nbo,cy\n", "header=True"),
        ("Friends\n1,2\n", "skip_rows=1"),
        ("1\n2\n", "two labels"),
        ("".join(f"{i},{i + 1}\n" for i in range(20)) + "#REF!,3\n", "numbered, except for '#REF!'"),
    ],
)
def test_read_edges_raises_for_ambiguous_list(tmp_path, text, message):
    (tmp_path / "edges.csv").write_text(text)
    with pytest.raises(at.InputError, match=message):
        dependent.folds(graph=tmp_path / "edges.csv", folds=2)


GRAPH = networkx.gnm_random_graph(30, 45, seed=1)
GRAPH.add_nodes_from([30, 31])
EDGES = pd.DataFrame(np.random.default_rng(0).permutation(GRAPH.edges))
MATRIX = networkx.to_numpy_array(GRAPH, dtype=int)
NAMES = [f"unit {i}" for i in GRAPH]
NAMED = pd.DataFrame(MATRIX, NAMES, NAMES)
AS_R = EDGES.set_axis(["V1", "V2"], axis=1).set_axis(EDGES.index + 1)


def read_degrees(graph, **options):
    return sorted(build_neighbourhoods(dict(graph=graph, **options), 1, n=len(GRAPH)).count_neighbours())


def write_weighted(path):
    heavy = networkx.Graph((*edge, {"weight": 1.5, "kind": "a, b"}) for edge in GRAPH.edges)
    networkx.write_edgelist(heavy, path)


WRITERS = {
    "pandas.csv": EDGES.to_csv,
    "pandas.xlsx": EDGES.to_excel,
    "pandas.parquet": AS_R.to_parquet,
    "plain.csv.gz": lambda path: EDGES.to_csv(path, header=False, index=False),
    "write.csv": lambda path: AS_R.to_csv(path, quoting=2),
    "write.table": lambda path: AS_R.rename(index=str).to_csv(path, sep=" ", quoting=2, index_label=False),
    "named.table": lambda path: (
        AS_R.set_axis(["from", "to"], axis=1)
        .rename(index=str)
        .to_csv(path, sep=" ", quoting=2, index_label=False)
    ),
    "unquoted.table": lambda path: AS_R.to_csv(path, sep=" ", index_label=False),
    "decimal commas.csv": lambda path: EDGES.assign(w=0.5).to_csv(
        path, sep=";", decimal=",", header=False, index=False
    ),
    "counts.txt": lambda path: EDGES.assign(w=1 + EDGES.index % 4).to_csv(
        path, sep=" ", header=False, index=False
    ),
    "surnames.tsv": lambda path: EDGES.map("Lee, A{}".format).to_csv(
        path, sep="\t", header=False, index=False
    ),
    "networkx.txt": lambda path: networkx.write_edgelist(GRAPH, path),
    "weighted.txt": write_weighted,
    "sparse.mtx": lambda path: mmwrite(path, sparse.coo_array(MATRIX)),
    "dense.mtx": lambda path: mmwrite(path, MATRIX),
    "matrix.txt": lambda path: np.savetxt(path, MATRIX, "%d"),
    "floats.txt": lambda path: np.savetxt(path, MATRIX),
    "matrix.csv": NAMED.to_csv,
    "numbered.csv": pd.DataFrame(MATRIX).to_csv,
    "header.csv": lambda path: NAMED.to_csv(path, index=False),
    "corner.csv": NAMED.rename_axis("who").to_csv,
    "numbered corner.csv": pd.DataFrame(MATRIX).rename_axis("id").to_csv,
    "blanks.xlsx": NAMED.replace(0, np.nan).to_excel,
}


@pytest.mark.parametrize("name", WRITERS)
def test_read_edges_accepts_each_file_format(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert read_degrees(tmp_path / name) == sorted(MATRIX.sum(axis=0))


@pytest.mark.parametrize(
    "graph",
    [
        GRAPH,
        GRAPH.edges,
        list(GRAPH.edges(data=True)),
        MATRIX,
        MATRIX.tolist(),
        MATRIX > 0,
        NAMED,
        NAMED.iloc[::-1],
        polars.DataFrame(MATRIX),
        polars.from_pandas(AS_R),
        AS_R.set_axis(["source", "target"], axis=1).set_index("source"),
    ],
    ids=lambda graph: type(graph).__name__,
)
def test_read_edges_accepts_each_container(graph):
    assert read_degrees(graph) == sorted(MATRIX.sum(axis=0))


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (EDGES.to_numpy().T, "a row for each edge"),
        (EDGES.reset_index(), "number its rows"),
        (EDGES.reset_index().iloc[::-1], "number its rows"),
        (MATRIX[:, :20], "like a matrix"),
        (np.abs(np.subtract.outer(range(9), range(9))), "distances"),
        (networkx.to_dict_of_lists(GRAPH), "list of pairs"),
        ([[node, *GRAPH[node]] for node in GRAPH], "lists of neighbours"),
        ([("Ann", "bo"), ("ann", "cy")], "both 'Ann' and 'ann'"),
    ],
)
def test_read_edges_names_other_graph_formats(graph, message):
    with pytest.raises(at.InputError, match=message):
        dependent.folds(graph=graph, folds=2)


def test_read_edges_never_takes_row_numbers_as_endpoints(tmp_path):
    AS_R.to_csv(path := tmp_path / "edges.csv")
    for options in (dict(skip_rows=1), dict(skip_rows=1, header=False), dict(header=False)):
        with pytest.raises(at.InputError, match="number its rows"):
            read_degrees(path, **options)


def test_read_edges_raises_for_default_pandas_header(tmp_path):
    (EDGES + 1).to_csv(path := tmp_path / "edges.csv", index=False)
    with pytest.raises(at.InputError, match="pandas' header"):
        read_degrees(path)
    assert read_degrees(path, header=True) == sorted(MATRIX.sum(axis=0))


@pytest.mark.parametrize("code", [99999, -99, "unknown"])
def test_read_edges_raises_for_missing_unit_code(code):
    edges = [*GRAPH.edges, (30, code), (31, code)]
    with pytest.raises(at.InputError, match=f"except for '{code}'") as caught:
        dependent.folds(graph=edges)
    assert read_degrees(edges, **caught.value.ways_out[0].options) == sorted(MATRIX.sum(axis=0))


def test_read_edges_normalizes_labels_like_tables():
    edges = [("Zu\u0308rich ", "\uff21"), ("A", "12.0")]
    result = build_neighbourhoods(dict(graph=edges), 1, units=["12", "A", "Zürich", "alone"])
    assert result.count_neighbours().tolist() == [1, 2, 1, 0]
    assert (
        build_neighbourhoods(dict(graph=NAMED), 1, units=NAMES[::-1]).count_neighbours().tolist()
        == MATRIX.sum(0)[::-1].tolist()
    )
    with pytest.raises(at.InputError, match="matrix has no labels"):
        build_neighbourhoods(dict(graph=MATRIX), 1, units=NAMES)


PEOPLE = networkx.relabel_nodes(GRAPH, lambda i: f"{'ABCDEFGH'[i % 8]}nn {'LMNO'[i // 8]}ee")
FRIENDS = pd.DataFrame(np.random.default_rng(0).integers(0, 30, (60, 3)))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: networkx.write_gml(GRAPH, path), "is GML"),
        (lambda path: networkx.write_graphml(GRAPH, path), "GraphML"),
        (lambda path: networkx.write_pajek(GRAPH, path), "Pajek"),
        (lambda path: path.write_text("graph {\n  0 -- 1;\n  1 -- 2;\n}\n"), "DOT"),
        (lambda path: path.write_text('{"0": [1, 2], "1": [2]}'), "JSON"),
        (lambda path: networkx.write_multiline_adjlist(GRAPH, path), "adjacency list"),
        (lambda path: networkx.write_adjlist(GRAPH, path), "adjacency list"),
        (lambda path: networkx.write_adjlist(networkx.balanced_tree(2, 3), path), "adjacency list"),
        (lambda path: networkx.write_adjlist(PEOPLE, path, delimiter=","), "adjacency list"),
        (lambda path: networkx.write_edgelist(PEOPLE, path), "names with spaces"),
        (lambda path: networkx.write_edgelist(networkx.grid_2d_graph(3, 3), path), "tuples"),
        (lambda path: path.write_text("".join(f"{i} -> {j}\n" for i, j in GRAPH.edges)), "column 3"),
        (
            lambda path: path.write_text("32 45\n" + EDGES.to_csv(sep=" ", header=False, index=False)),
            "counts",
        ),
        (lambda path: FRIENDS.set_axis(["id", "best", "next"], axis=1).to_csv(path, index=False), "'next'"),
        (lambda path: FRIENDS.set_axis(["ego", "alter", "alter2"], axis=1).to_csv(path), "'alter2'"),
        (
            lambda path: path.write_text('from,to\nann,"bo, cy"\nbo,"ann, cy"\ncy,ann\n'),
            "several units in one cell",
        ),
    ],
)
def test_read_edges_rejects_other_files(tmp_path, write, message):
    write(tmp_path / "graph.txt")
    with pytest.raises(at.InputError, match=message):
        read_degrees(tmp_path / "graph.txt")
