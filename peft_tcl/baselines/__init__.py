"""The methods that TCL and MetaLTDS are compared with. Their tuners are here, and their training in `strategies`."""

from .._compat import TunerType, register_tuner
from .attention import SAPTConfig, SAPTModel
from .full import FullWeightsConfig, FullWeightsModel
from .lowrank import LoraBankConfig, LoraBankModel, OLoraConfig, OLoraModel

register_tuner(TunerType.FULL_WEIGHTS, FullWeightsConfig, FullWeightsModel)
register_tuner(TunerType.LORA_BANK, LoraBankConfig, LoraBankModel)
register_tuner(TunerType.OLORA, OLoraConfig, OLoraModel)
register_tuner(TunerType.SAPT, SAPTConfig, SAPTModel)

__all__ = ["FullWeightsConfig", "LoraBankConfig", "OLoraConfig", "SAPTConfig"]
