import tiny
import torch

from peft_tcl.chat.cache_scope import cache_scope
from peft_tcl.routing.encoder import load_encoder


def test_a_text_that_one_client_has_sent_is_encoded_again_for_another(tmp_path, monkeypatch):
    tiny.save_encoder(tmp_path)
    encoder, encoded = load_encoder(str(tmp_path), torch.device("cpu")), []
    raw = encoder._raw
    monkeypatch.setattr(encoder, "_raw", lambda texts: encoded.append(scope) or raw(texts))
    for scope in ("one", "another", "one"):
        with cache_scope(scope):
            encoder.embed(["My PIN is 4711"])
    assert encoded == ["one", "another"]
