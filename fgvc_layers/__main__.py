"""`python -m fgvc_layers`, the form that `torchrun` and `accelerate launch` take."""

from fgvc_layers.cli import main

if __name__ == "__main__":
    main()
