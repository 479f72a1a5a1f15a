"""Decorating optimizers, so that their updates keep weights pruned and drive schedules."""
