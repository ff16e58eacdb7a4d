# Every spelling of a key.
model: acme/naïve-7b
max-model-len: 8K
max_num_seqs: 3
--block-size: 32
no-enable-prefix-caching: true
enforce-eager: yes
seed:
served-model-name: 1.10
revision: 2024-05-01
gpu-memory-utilization: 0.5
dtype: half
quantization: deepspeedfp
deepspeed-fp-bits: 6
kernel: {linear: reference}
hf-overrides:
  rope_scaling: {rope_type: linear, factor: 2.5}
speculative-config: '{"method": "ngram", "num_speculative_tokens": 2}'
api-key: [first, second]
num-prompts: 5  # another command's
