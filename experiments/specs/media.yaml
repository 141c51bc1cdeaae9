# Name a folder on each of your disks. The model is imported into each; /dev/shm is RAM, so empty it afterwards.
name: Cold folder on different media
model: ibm-granite/granite-3.1-1b-a400m-instruct
base:
  context: 512
  hot_layer_limit: 25%
vary:
  cold_dir: [default, /dev/shm/colibri_jax]
