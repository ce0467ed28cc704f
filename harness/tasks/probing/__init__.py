"""Tasks that predict a label from hidden states: choice and exposure."""
