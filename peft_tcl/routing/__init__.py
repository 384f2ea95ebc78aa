"""Work out which task a request belongs to, and answer it."""

from .api import calibrate_threshold, encode_prompts, route_by_loss, score_tasks
from .router import RoutedOutput

__all__ = ["RoutedOutput", "calibrate_threshold", "encode_prompts", "route_by_loss", "score_tasks"]
