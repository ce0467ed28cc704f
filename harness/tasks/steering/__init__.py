"""Tasks that edit the residual stream: steering, long-form and transfer."""
