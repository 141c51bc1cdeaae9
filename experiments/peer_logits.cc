// peer_logits MODEL.gguf OUT ID...: llama.cpp's logits after each of the ids, as float32, with a float32 cache.
#include <cstdio>
#include <cstdlib>

#include "llama.h"

int main(int count, char** words) {
  const int tokens = count - 3;
  if (tokens < 1) return 2;
  llama_backend_init();
  llama_model* model = llama_model_load_from_file(words[1], llama_model_default_params());
  if (!model) return 1;

  llama_context_params settings = llama_context_default_params();
  settings.n_ctx = settings.n_batch = settings.n_ubatch = (tokens + 255) / 256 * 256;
  settings.n_threads = settings.n_threads_batch = 1;
  settings.type_k = settings.type_v = GGML_TYPE_F32;
  settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  llama_context* context = llama_init_from_model(model, settings);
  if (!context) return 1;

  llama_batch_ext* batch = llama_batch_ext_init(context);
  for (llama_pos position = 0; position < tokens; ++position) {
    const int index = llama_batch_ext_add_token(batch, 0, std::atoi(words[3 + position]));
    if (index < 0 || !llama_batch_ext_set_pos(batch, index, &position)) return 1;
    llama_batch_ext_set_output_logits(batch, index, true);
  }
  if (llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch)) return 1;

  std::FILE* out = std::fopen(words[2], "wb");
  if (!out) return 1;
  const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
  for (int index = 0; index < tokens; ++index) {
    std::fwrite(llama_get_logits_ith(context, index), sizeof(float), vocabulary, out);
  }
  return std::fclose(out) != 0;
}
