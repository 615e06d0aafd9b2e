"""What processes say to each other, as typed messages. `paramhub._wire` carries them."""
