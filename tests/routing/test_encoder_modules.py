"""The encoder does what Sentence Transformers does with a model's settings, or refuses the model."""

import json
import shutil

import pytest
import tiny
import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

from peft_tcl.routing.encoder import load_encoder

TEXTS = ["cab", "cab fare ride"]
POOLINGS = {
    "cls_token": lambda hidden: hidden[0],
    "lasttoken": lambda hidden: hidden[-1],
    "max_tokens": lambda hidden: hidden.amax(0),
    "mean_tokens": lambda hidden: hidden.mean(0),
}


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    return tiny.save_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture
def load(bare, tmp_path):
    def with_files(files):
        shutil.copytree(bare, tmp_path, dirs_exist_ok=True)
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(json.dumps(content))
        return load_encoder(str(tmp_path), torch.device("cpu"))

    return with_files


def modules(**paths):
    return [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in paths.items()]


@pytest.mark.parametrize("mode", POOLINGS)
@torch.no_grad()
def test_each_pooling_leaves_out_the_padding(load, bare, mode):
    listed = modules(Transformer="", Pooling="pool", Normalize="2_Normalize")
    encoder = load({"modules.json": listed, "pool/config.json": {f"pooling_mode_{mode}": True}})
    model, tokenizer = AutoModel.from_pretrained(bare), AutoTokenizer.from_pretrained(bare)
    hidden = [model(torch.tensor([ids])).last_hidden_state[0] for ids in tokenizer(TEXTS)["input_ids"]]
    torch.testing.assert_close(encoder._raw(TEXTS), F.normalize(torch.stack(list(map(POOLINGS[mode], hidden)))))


def test_case_and_length_are_as_the_model_says(load):
    encoder = load({"sentence_bert_config.json": {"do_lower_case": True, "max_seq_length": 3}})
    torch.testing.assert_close(encoder.embed(["cab cab cab CAB FARE RIDE"]), encoder.embed(["fare fare cab fare ride"]))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"modules.json": modules(Transformer="", Pooling="1_Pooling", Dense="2_Dense")}, "Dense module"),
        ({"config_sentence_transformers.json": {"prompts": {"q": "query: "}, "default_prompt_name": "q"}}, "prompt"),
        ({"config_sentence_transformers.json": {"truncate_dim": 8}}, "truncate_dim"),
        ({"1_Pooling/config.json": {"pooling_mode": "weightedmean"}}, "pooling is weightedmean"),
        ({"1_Pooling/config.json": {"pooling_mode": ["cls", "mean"]}}, r"pooling is cls\+mean"),
    ],
)
def test_what_would_be_ignored_is_refused(load, files, cause):
    with pytest.raises(OSError, match=f"cannot be loaded.*{cause}"):
        load(files)
