"""Published models as teachers. Each adapter imports its model's library on use."""
