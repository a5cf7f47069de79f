"""What `raybatch.Detector` and `raybatch.open` are made of."""
