"""`spola report`, as headless Chromium shows it."""

import base64
import html
import json
import re
import shutil
import subprocess

import numpy as np
import pytest

from spola.cli import main
from spola.storage import Folder

TAGS = '<a href="#">a</a> <b>&amp; </script><img src=x> %{z}'
"""Text with all that HTML or Plotly would read as markup."""


def write_run(folder, steps=40, resumes=((10, 3), (25, 2))):
    """On two ranks, then on three, where rank 2 is slow, then on two again."""
    metrics, exchanges, ranks = [], [], 2
    for step in range(1, steps + 1):
        line = {"step": step, "loss": 1 + 9 / step, "tokens_per_s": 1000.0 + step, "seconds": 2, "samples": [step]}
        if step - 1 in dict(resumes):
            line["resumed_from"], ranks = step - 1, dict(resumes)[step - 1]
        metrics.append(line | {"ranks": ranks} | ({"eval_loss": 2 + 9 / step} if step % 20 == 0 else {}))
        if step % 5 == 0 and step <= 40:
            waited = [
                [0.01 * (waiter != peer) * (1 + 4 * (peer == 2)) for peer in range(ranks)] for waiter in range(ranks)
            ]
            exchanges.append(
                {"step": step, "steps": 5, "layers": ["first", TAGS], "expert_rows": [[10, 20, 30, 20], [step, 0]]}
                | {"ranks": ranks, "rank_group": 1, "waited": waited, "slowest": [[ranks - 1, waited[0][-1]]]}
            )
    for name, lines in (("metrics.jsonl", metrics), ("exchange.jsonl", exchanges)):
        Folder(folder).write(name, "".join(json.dumps(line) + "\n" for line in lines).encode())
    return folder


def charts(page):
    """Each chart's traces and layout, as the page hands them to Plotly."""

    def unpack(value):
        if "bdata" not in value:
            return value
        numbers = np.frombuffer(base64.b64decode(value["bdata"]), value["dtype"])
        return numbers.reshape(list(map(int, value.get("shape", "-1").split(","))))

    body, decoder = page.partition("<body>")[2], json.JSONDecoder(object_hook=unpack)
    for start in re.finditer(r'newPlot\(\s*"[^"]*",\s*', body):
        traces, end = decoder.raw_decode(body, start.end())
        yield traces, decoder.raw_decode(body, body.index("{", end))[0]


def report(folder, *flags):
    main(["report", str(folder), *flags])
    return Folder(folder).read("report.html").decode()


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_page_draws_itself_with_no_network_and_users_text_stays_text(tmp_path):
    folder = write_run(tmp_path / "run <i>é & co")
    report(folder)
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server", "--disable-background-networking"]
    browser = ["chromium", "--headless", "--no-sandbox", f"--user-data-dir={tmp_path}/profile", *offline]
    shown = subprocess.run(
        [*browser, "--enable-logging=stderr", "--dump-dom", (folder / "report.html").as_uri()],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "CONSOLE" not in shown.stderr  # No script failed, and the page asked for nothing that it may not load.
    body = re.sub(r"(?s)<script.*?</script>", "", shown.stdout[shown.stdout.rindex("<body>") :])
    texts = [html.unescape(text) for text in re.findall(r">([^<>]+)</(?:text|h1|h2)>", body)]
    assert {str(folder), TAGS, "Expert load", "Who waited for whom, on 3 ranks"} <= set(texts)
    assert (texts.count("resumed on 3 ranks"), texts.count("resumed on 2 ranks")) == (2, 2)
    assert re.search(r"(^|\|)0\|1\|2\|3\|first\|", "|".join(texts)), "each expert has one tick, with its own id"
    assert (body.count('class="trace scatter'), body.count("<image ")) == (3, 3)  # Curves, and heat maps.


def test_the_charts_hold_the_runs_figures(tmp_path):
    page = report(write_run(tmp_path))
    ((loss, held_out), layout), ((speed,), _), ((whole, last), _), ((two,), _), ((three,), _) = charts(page)
    assert (loss["x"].tolist(), loss["y"][2], held_out["x"].tolist()) == (list(range(1, 41)), 4, [20, 40])
    assert speed["y"][-1] == 1040
    assert [shape["x0"] for shape in layout["shapes"]] == [10.5, 25.5]
    np.testing.assert_allclose(2 ** whole["z"], [[0.5, 1, 1.5, 1], [2, 0.25, np.nan, np.nan]])
    assert (whole["customdata"][1, 0, 1], last["customdata"][1, 0, 1]) == (sum(range(5, 41, 5)), 40)
    np.testing.assert_allclose(two["z"], [[np.nan, 2], [2, np.nan]])
    np.testing.assert_allclose(three["z"][0], [np.nan, 2, 10])
    assert "for rank 2: 10 ms a step" in page
    assert "1 expert got none" in page


def test_a_long_run_is_thinned_and_keeps_its_spikes(tmp_path, monkeypatch):
    monkeypatch.setattr("spola.storage.folder._CHUNK_BYTES", 10_007)
    (lowest, highest, mean, _), layout = next(charts(report(write_run(tmp_path, 5000, [(n, 2) for n in range(1, 50)]))))
    assert len(mean["y"]) <= 2000
    assert (highest["y"][0], lowest["y"][0], mean["y"][0], mean["x"][-1]) == (10, 4, 6.5, 5000)
    assert len(layout["shapes"]) == 49


def test_a_run_that_is_still_going_is_drawn_as_far_as_it_got(tmp_path, monkeypatch, capsys):
    Folder("memory://going").write("metrics.jsonl", b'\xef\xbb\xbf{"step": 1, "loss": 3}\r\n\r\n{"step": 2, "lo')
    monkeypatch.chdir(tmp_path)
    main(["report", "memory://going", "--to", "page.html"])
    assert capsys.readouterr().out == "page.html\n"
    page = (tmp_path / "page.html").read_text()
    assert [trace["y"].tolist() for traces, _ in charts(page) for trace in traces] == [[3]]
    assert page.count("Nothing is logged") == 2


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (None, [], "has no metrics.jsonl"),
        ("", [], "no step yet"),
        ('{"step": 1, "loss": 3}\n{"step"\n{"step": 3, "loss": 3}\n', [], "Line 2 of .*metrics.jsonl is not as"),
        ('{"step": 1}\n', [], "Line 1 .* lacks 'loss'"),
        ('{"step": 1, "loss": "<b>"}\n', [], "Line 1"),
        ("[1]\n", [], "Line 1"),
        ('{"step": 1, "loss": 3}\n', ["--to", "metrics.jsonl"], "must name a file that ends in .html"),
    ],
)
def test_bad_input_is_one_message(tmp_path, text, flags, message):
    if text is not None:
        (tmp_path / "metrics.jsonl").write_text(text)
    with pytest.raises(SystemExit, match=message):
        report(tmp_path, *flags)
    assert not (tmp_path / "report.html").exists()
