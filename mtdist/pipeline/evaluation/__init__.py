"""Commands for ROC and FROC evaluation."""
