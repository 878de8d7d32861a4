# torchprof bench examples/bench.yml
# It needs no GPU. With torchao installed, add recipes such as int8wo and int8dq.
benchmark_mode: inference
output_dir: workspace/bench
quantization_config_recipe_names:
  - baseline

model_params:
  - name: matmul
    model_type: linear
    matrix_shapes:
      - name: pow2 # 128, 256 and 512, cubed
        min_power: 7
        max_power: 9
    high_precision_dtype: torch.float32
    device: cpu

  - name: block
    model_type: transformer_block
    matrix_shapes:
      - name: custom
        shapes:
          - [4, 256, 256] # m, k, n
    high_precision_dtype: torch.float32
    use_torch_compile: false
    device: cpu
    enable_profiler: true
