import json

import pytest
import routing_speed


@pytest.mark.parametrize("method", ["tcl", "metaltds"])
def test_the_scale_benchmark_reaches_its_sizes_and_memory_grows_no_faster_than_they_do(method, tmp_path, monkeypatch):
    options = ["--sizes", 6, 24, "--repeats", 1, "--width", 16, "--method", method, "--output", tmp_path / "scale.json"]
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    routing_speed.main(["growth", *map(str, options)])
    results = json.loads((tmp_path / "scale.json").read_text())["results"]
    assert [(each["bank"]["tasks"], each["right"] > 0.9) for each in results["sizes"].values()] == [
        (6, True),
        (24, True),
    ]
    exponents = {name: values[0] for name, values in results["growth"].items() if name.endswith("bytes")}
    assert exponents["bank.file_bytes"] > 0.5
    # An append may be the one that moves the bank to a larger allocation.
    assert [name for name, value in exponents.items() if value > 1.15 and not name.startswith(("add", "train"))] == []
