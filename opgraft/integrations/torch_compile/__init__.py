"""The torch.compile backend, and its hooks into Dynamo and Inductor."""
