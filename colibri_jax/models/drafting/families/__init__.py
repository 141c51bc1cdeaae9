"""One file for each family with an MTP layer, named as in `models/families/`. It lists its `PREDICTORS`."""
