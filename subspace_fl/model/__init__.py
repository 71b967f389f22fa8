"""The pretrained model with its adapter. It needs only PyTorch, Transformers and PEFT."""
