"""Runs dtjax on Cloud TPUs; see docs/launch.md."""
