"""Work out which task a request belongs to, and answer it."""

from .router import RoutedOutput, calibrate_threshold, route_by_loss, score_tasks

__all__ = ["RoutedOutput", "calibrate_threshold", "route_by_loss", "score_tasks"]
