"""Judging answers: attack rates, refusals and the usefulness guard."""
