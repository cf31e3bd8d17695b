"""What vLLM and SGLang each accept, pad and place: rules over the same layers."""
