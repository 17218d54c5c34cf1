"""The build engine: steps, receipts and the history. It knows no stage."""
