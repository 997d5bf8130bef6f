"""With several replicas, the actor that stands where the tokenizers expect one scheduler."""
