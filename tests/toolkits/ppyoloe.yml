# A PP-YOLOE+ that trains in seconds. The test adds the paths and a Sparsity block.
architecture: YOLOv3
use_gpu: false
metric: COCO
num_classes: 4
epoch: 4
snapshot_epoch: 1
log_iter: 1
worker_num: 0
use_ema: true
ema_black_list: [proj_conv.weight]
width_mult: 0.25
depth_mult: 0.33
export: {post_process: true, nms: false}

YOLOv3: {backbone: CSPResNet, neck: CustomCSPPAN, yolo_head: PPYOLOEHead, post_process: null}
CSPResNet:
  layers: [3, 3, 3, 3]
  channels: [64, 64, 128, 128, 128]
  return_idx: [1, 2, 3]
  use_large_stem: true
  use_alpha: true
CustomCSPPAN: {out_channels: [128, 128, 128], stage_num: 1, block_num: 3, act: swish, spp: true}
PPYOLOEHead:
  fpn_strides: [32, 16, 8]
  static_assigner_epoch: -1
  static_assigner: {name: ATSSAssigner, topk: 1}
  assigner: {name: TaskAlignedAssigner, topk: 4}
  nms: {name: MultiClassNMS, nms_top_k: 10, keep_top_k: 5, score_threshold: 0.0, nms_threshold: 0.7}

LearningRate:
  base_lr: 0.001
  schedulers: [{name: CosineDecay, max_epochs: 5, use_warmup: false}]
OptimizerBuilder:
  optimizer: {type: Momentum, momentum: 0.9}
  regularizer: {type: L2, factor: 0.0005}

TrainReader:
  sample_transforms: &transforms
    - Decode: {}
    - Resize: {target_size: [64, 64], keep_ratio: false, interp: 1}
    - NormalizeImage: {mean: [0.0, 0.0, 0.0], std: [1.0, 1.0, 1.0], is_scale: true}
    - Permute: {}
  batch_transforms: [PadGT: {}]
  batch_size: 4
  shuffle: false
  use_shared_memory: false
EvalReader: {sample_transforms: *transforms, batch_size: 4}
TestReader: {sample_transforms: *transforms, batch_size: 1, inputs_def: {image_shape: [3, 64, 64]}}
