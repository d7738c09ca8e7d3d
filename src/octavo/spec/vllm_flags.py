"""vLLM's flags that Octavo does not act on: those of 0.32, and older ones that are still met.

Each stands under `INERT` if it cannot change a result, or under the feature that it asks for. An
options class that declares the same name wins. An entry is written as

    --name,-alias    a switch
    --name=X         a flag with a value; X... for several
    --name=a|b       the same, where these values leave the feature off, as an empty one does
    --name.key       a key of a JSON flag
"""

from octavo.spec.flags import INERT, Feature, table

_MEDIA = Feature("images, audio or video")
_PLUGINS = Feature("plug-ins")
_BEAMS = Feature("beam search")
_PROFILER = Feature("a profiler")
_REPLICAS = Feature("data parallelism", "Start a server for each replica.")

# Mistral's repositories hold each model in Transformers' files too, and those are read.
_TOKENIZER = table(
    {
        INERT: "--trust-remote-code",
        Feature("a tokenizer outside Transformers"): "--tokenizer-mode=auto|hf|slow|mistral",
    }
)

ENGINE = _TOKENIZER | table(
    {
        INERT: """
        --code-revision=X --allow-deprecated-quantization --use-fp64-gumbel --renderer-num-workers=X
        --served-model-name=X... --additional-config=X --fail-on-environ-validation
        --shutdown-timeout=X --enable-reasoning --guided-decoding-backend=X
        --structured-outputs-config=X

        --safetensors-load-strategy=X --safetensors-prefetch-num-threads=X --use-tqdm-on-load
        --safetensors-prefetch-block-size=X --model-loader-extra-config=X --ignore-patterns=X...
        --pt-load-map-location=X --max-parallel-loading-workers=X

        --compilation-config,-cc=X --optimization-level,-O=X --performance-mode=X --kernel-config=X
        --cudagraph-capture-sizes=X... --cuda-graph-sizes=X... --max-cudagraph-capture-size=X
        --max-seq-len-to-capture=X --ir-op-priority=X --enable-flashinfer-autotune --moe-backend=X
        --linear-backend=X --sparse-indexer-topk-backend=X --attention-backend=X
        --attention-config,-ac=X --disable-cascade-attn --gdn-prefill-backend=X
        --kda-prefill-backend=X --kda-decode-backend=X --engram-config=X --enable-cumem-allocator

        --mamba-config=X --mamba-backend=X --mamba-ssu-algorithm=X --mamba-cache-philox-rounds=X
        --mamba-block-size=X --mamba-cache-mode=X
        --enable-mamba-shared-prefix-checkpoint --use-replayssm --replayssm-buffer-len=X

        --swap-space=X --prefix-caching-hash-algo=X --prefix-cache-retention-interval=X
        --prefix-match-unit=X --kv-sharing-fast-prefill --swa-bounded-replay
        --disable-hybrid-kv-cache-manager --use-v2-block-manager --kv-offloading-backend=X
        --offload-backend=X --cpu-offload-params=X... --offload-params=X...
        --offload-num-in-group=X --offload-prefetch-step=X

        --async-scheduling --max-num-scheduled-tokens=X --max-num-active-seqs=X --watermark=X
        --long-prefill-token-threshold=X --long-prefill-token-threshold-adaptive
        --scheduler-reserve-full-isl --prefill-schedule-interval=X --stream-interval=X
        --num-scheduler-steps=X --max-num-partial-prefills=X --max-long-partial-prefills=X

        --master-addr=X --master-port=X --distributed-timeout-seconds=X --disable-custom-all-reduce
        --cpu-distributed-timeout-seconds=X --numa-bind --numa-bind-nodes=X... --numa-bind-cpus=X...
        --dcp-comm-backend=X --dcp-q-replicate --dcp-kv-cache-interleave-size=X --enable-hc-sp
        --cp-kv-cache-interleave-size=X --data-parallel-address,-dpa=X --dp-sync-interval=X
        --data-parallel-rpc-port,-dpp=X --data-parallel-backend,-dpb=X --fault-tolerance-config=X
        --disable-nccl-for-dp-synchronization --enable-batch-sharded-sampling
        --enable-expert-parallel,-ep --enable-ep-weight-filter --all2all-backend=X --enable-eplb
        --eplb-config=X --expert-placement-strategy=X --elastic-ep-max-dp-size=X --enable-dbo
        --ubatch-size=X --dbo-decode-token-threshold=X --dbo-prefill-token-threshold=X
        --enable-shm-tensor-arena --enable-nccl-comm-suspend --sleep-mode-offload-cudagraph
        --sleep-preserve-parameter-names=X...

        --language-model-only --limit-mm-per-prompt=X --allowed-local-media-path=X
        --allowed-media-domains=X... --media-io-kwargs=X --mm-processor-kwargs=X
        --mm-processor-cache-gb=X --mm-processor-cache-type=X --mm-processor-device=X
        --disable-mm-preprocessor-cache --mm-hasher-algorithm=X --mm-shm-cache-max-object-size-mb=X
        --mm-encoder-tp-mode=X --mm-encoder-attn-backend=X --mm-encoder-attn-dtype=X
        --mm-encoder-fp8-scale-path=X --mm-encoder-fp8-scale-save-path=X --mm-tensor-ipc=X
        --mm-encoder-fp8-scale-save-margin=X --interleave-mm-strings --skip-mm-profiling
        --video-pruning-rate=X --video-pruning-method=X --mm-ipc-gpu-memory-gb=X
        --mm-device-do-normalize --disable-chunked-mm-input --enable-mm-processor-stats
        --ec-manager-config=X

        --lora-dtype=X --fully-sharded-loras
        --enable-tower-connector-lora --specialize-active-lora
        --enable-mixed-moe-lora-format --enable-moe-shared-loras --max-lora-cls-labels=X

        --disable-log-stats --enable-log-requests --disable-log-requests --aggregate-engine-logging
        --logging-config=X --log-level=X --log-config-file=X --enable-logging-iteration-details
        --show-hidden-metrics-for-version=X --kv-cache-metrics --kv-cache-metrics-sample=X
        --custom-histogram-buckets=X --cudagraph-metrics --enable-mfu-metrics
        --per-request-spec-decode-metrics=X --jit-monitor-mode=X --jit-monitor-verbose
        """,
        Feature("the older choice of a task", "Pass --runner pooling."): "--task=auto|generate",
        Feature("offloading"): "--cpu-offload-gb=0 --offload-group-size=0",
        Feature("a cache that other programs share"): """
        --kv-transfer-config=X --kv-events-config=X --ec-transfer-config=X
        """,
        _REPLICAS: """
        --data-parallel-size,-dp=1 --data-parallel-size-local,-dpl=1 --data-parallel-rank,-dpn=0
        --data-parallel-start-rank,-dpr=0 --data-parallel-hybrid-lb,-dph --enable-elastic-ep
        --data-parallel-external-lb,-dpe --data-parallel-multi-port-external-lb,-dpm
        --enable-fault-tolerance
        """,
        Feature("context parallelism"): """
        --decode-context-parallel-size,-dcp=1 --prefill-context-parallel-size,-pcp=1
        """,
        Feature("several nodes without Ray", "Pass --distributed-executor-backend ray."): """
        --nnodes,-n=1 --node-rank,-r=0
        """,
        Feature("a choice of GPUs by flag", "Set CUDA_VISIBLE_DEVICES."): "--device-ids=X",
        Feature("another implementation of the model"): """
        --model-impl=auto|vllm|transformers --model-class-overrides=X
        """,
        Feature("another source of the config", "Pass --hf-overrides."): """
        --config-format=auto|hf|mistral --hf-config-path=X --rope-scaling=X --rope-theta=X
        """,
        Feature("weights apart from their config"): "--model-weights=X",
        Feature("quantization by kind of layer", "Pass --quantization."): "--quantization-config=X",
        Feature("scales fitted to traffic"): "--calculate-kv-scales",
        Feature("stochastic rounding"): "--enable-mamba-cache-stochastic-rounding",
        Feature("attention other than the model's"): """
        --disable-sliding-window --attention-config.use_non_causal
        """,
        Feature("logits, or logprobs after sampling"): "--logprobs-mode=raw_logprobs",
        Feature("outputs beside tokens and logprobs"): """
        --enable-return-routed-experts --return-sampling-mask --aux-output-config=X
        """,
        Feature("a setting for all grammars"): """
        --structured-outputs-config.disable_any_whitespace
        --structured-outputs-config.disable_additional_properties
        --structured-outputs-config.enable_in_reasoning
        """,
        Feature("reasoning in the engine", "Pass --reasoning-parser to `octavo serve`."): """
        --reasoning-parser=X --reasoning-config=X --structured-outputs-config.reasoning_parser
        """,
        _MEDIA: "--enable-mm-embeds --mm-encoder-only --default-mm-loras=X",
        Feature("embeddings as prompts"): "--enable-prompt-embeds",
        Feature("diffusion models"): "--diffusion-config,-dc=X",
        Feature("watermarks"): "--watermark-config=X",
        Feature("replayed decoding"): "--enable-trace-replay",
        Feature("sleep and new weights"): "--enable-sleep-mode --weight-transfer-config=X",
        Feature("a queue of another size"): "--max-num-queued-reqs=X --max-num-queued-tokens=X",
        Feature("disaggregated serving"): "--tokens-only",
        Feature("OpenTelemetry traces"): "--otlp-traces-endpoint=X --collect-detailed-traces=X...",
        _PROFILER: "--profiler-config=X --ray-workers-use-nsight --enable-layerwise-nvtx-tracing",
        _PLUGINS: """
        --logits-processors=X... --io-processor-plugin=X --reasoning-parser-plugin=X
        --structured-outputs-config.reasoning_parser_plugin --scheduler-cls=X --worker-cls=auto
        --worker-extension-cls=X
        """,
    }
)

SERVER = table(
    {
        INERT: """
        --enable-log-outputs --enable-log-deltas --log-error-stack
        --disable-access-log-for-endpoints=X --enable-request-id-headers
        --enable-server-load-tracking --enable-tokenizer-info-endpoint --disable-fastapi-docs
        --enable-offline-docs --api-server-count,-asc=X --disable-frontend-multiprocessing
        --h11-max-incomplete-event-size=X --h11-max-header-count=X --ssl-ca-certs=X
        --trust-request-mm-kwargs --enable-flash-late-interaction --cohere-is-reasoning-model
        --cohere-format=X --data-parallel-supervisor-port=X --dp-supervisor-probe-interval-s=X
        --dp-supervisor-probe-timeout-s=X --dp-supervisor-probe-failure-threshold=X
        """,
        _PLUGINS: "--tool-parser-plugin=X --middleware=X",
        _REPLICAS: "--headless",
        Feature("gRPC"): "--grpc --grpc-port=X",
        Feature("disaggregated serving"): "--enable-scale-out",
        Feature("hosted tools"): "--tool-server=X",
        Feature("templates from requests", "Pass --chat-template."): """
        --trust-request-chat-template
        """,
        Feature("another way to render chats"): """
        --tool-strict-level=auto --anthropic-disabled-thinking-effort=auto
        """,
        Feature("another form for all answers"): """
        --response-role=assistant --enable-per-request-metrics --sse-keep-alive-interval=0
        --fingerprint-mode=full --fingerprint-value=X
        """,
        Feature("CORS rules beyond origins", "Set them in a proxy."): """
        --allow-credentials --allowed-methods=["*"] --allowed-headers=["*"]
        """,
        Feature("TLS settings beyond a certificate", "Set them in a proxy."): """
        --ssl-cert-reqs=0 --ssl-ciphers=X --enable-ssl-refresh
        """,
    }
)

RUN_BATCH = SERVER | table(
    {
        INERT: "--output-tmp-dir=X --host=X --port=X --url=X",
        Feature("metrics of a batch"): "--enable-metrics",
    }
)

_DATASETS = table(
    {
        INERT: """
        --no-stream --skip-chat-template --custom-output-len=X --custom-ensure-client-side-data
        --spec-bench-output-len=X --spec-bench-category=X --speed-bench-dataset-subset=X
        --speed-bench-output-len=X --speed-bench-category=X --timed-trace-chunk-hash-size=X
        --timed-trace-sec-multiplier=X --timed-trace-label-timestamp=X
        --timed-trace-label-input-length=X --timed-trace-label-output-length=X
        --timed-trace-label-hash-ids=X --blazedit-min-distance=X --blazedit-max-distance=X
        --asr-min-audio-len-sec=X --asr-max-audio-len-sec=X --hf-subset=X --hf-split=X --hf-name=X
        --hf-output-len=X --bfcl-categories=X --random-batch-size=X --no-reranker
        --random-mm-base-items-per-request=X --random-mm-num-mm-items-range-ratio=X
        --random-mm-limit-mm-per-prompt=X --random-mm-bucket-config=X --lora-assignment=X
        """,
        _MEDIA: "--enable-multimodal-chat",
        _PROFILER: "--profile",
        Feature("another way to draw conversations"): "--no-oversample --disable-shuffle",
    }
)

BENCH_LATENCY = table({_BEAMS: "--use-beam-search", _PROFILER: "--profile"})

BENCH_THROUGHPUT = _DATASETS | table(
    {
        INERT: "--hf-max-batch-size=X --hf-enable-torch-compile --prequeue-requests",
        Feature("a benchmark of another engine"): "--backend=vllm|octavo",
        Feature("a benchmark of AsyncLLM", "Use `octavo bench serve`."): "--async-engine",
    }
)

BENCH_SERVE = (_DATASETS | _TOKENIZER) | table(
    {
        INERT: "--disable-tqdm --request-id-prefix=X --timeline-itl-thresholds=X",
        _BEAMS: "--use-beam-search",
        Feature("another shape of load", "Pass --request-rate and --burstiness."): """
        --ramp-up-strategy=X --ramp-up-start-rps=X --ramp-up-end-rps=X --probe-request-rate=0
        --self-timed
        """,
        Feature("templates in the client", "Pass --backend openai-chat and --extra-body."): """
        --chat-template-kwargs=X
        """,
        Feature("a client without a tokenizer", "Pass --tokenizer."): "--skip-tokenizer-init",
        Feature("unchecked certificates", "Name yours in SSL_CERT_FILE."): "--insecure",
        Feature("several results in a file", "Pass --result-filename."): "--append-result",
        Feature("plots", "Pass --save-detailed."): "--plot-timeline --plot-dataset-stats",
    }
)
