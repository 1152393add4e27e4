"""Learning from rewards: sampling completions from the model that trains, and the loss on them."""
