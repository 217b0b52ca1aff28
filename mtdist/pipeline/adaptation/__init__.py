"""Commands for case libraries and case-adaptive prediction."""
