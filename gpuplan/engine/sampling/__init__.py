"""Token sampling with penalties, logit biases and grammar masks."""
