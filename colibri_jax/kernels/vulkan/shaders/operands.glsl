// What a dispatch is given. All memory is reached by its address, so no limit on a bound range applies.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require

const uint RUN = 32;  // Columns that share one activation scale.

layout(buffer_reference, std430, buffer_reference_align = 4) buffer Words { uint at[]; };
layout(buffer_reference, std430, buffer_reference_align = 4) buffer Floats { float at[]; };

// An *item* is a token's choice of an expert. A task is a tile of items that chose the same one. As in experts.cc.
struct Task {
  Words block;
  uint first_item, item_count;
  uint offsets[3];  // Of its matrices in the block, in bytes.
  uint first_bias;
};
layout(buffer_reference, std430, buffer_reference_align = 8) readonly buffer Tasks { Task at[]; };

// As `Operands` in experts.cc.
layout(push_constant) uniform Operands {
  Tasks tasks;
  Words item_tokens;
  Floats biases;
  Words first, second;  // Inputs.
  Words target;
  uint matrix;       // The gate, the up or the down.
  uint bias_offset;  // From a task's first.
};

// A quantized run has its bytes, its scale, and the sums of its values: of all, and of each half.
const uint SCALE_WORD = 8, SUM_WORD = 9, QUANTIZED_WORDS = 12;
