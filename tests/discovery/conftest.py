import pytest
import torch

from peft_tcl.bank.config import DEFAULT_ENCODER
from peft_tcl.routing.encoder import load_encoder


@pytest.fixture(scope="module", autouse=True)
def uncentred_encoder(default_encoder):
    """The tiny encoder is centred on spelled-out English, from which all of its own words lie in one direction."""
    encoder = load_encoder(DEFAULT_ENCODER, torch.device("cpu"))
    encoder.forget()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encoder, "_origin", torch.zeros_like(encoder._origin))
        yield
    encoder.forget()
