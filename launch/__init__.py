"""Runs dtjax on Cloud TPUs; see docs/scaling.md."""
