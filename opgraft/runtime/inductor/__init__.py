"""Our hooks into Dynamo and Inductor. Most of the private torch API that we use is here."""
