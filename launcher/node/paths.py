"""Where things are mounted in a container."""

# The same paths on every node, since under Ray the head tells the workers where the model is.
HOME = "/launcher/home"
HF_HOME = "/launcher/hf"
HF_HUB_CACHE = "/launcher/hub"
RECIPE_DIR = "/launcher/recipe"
