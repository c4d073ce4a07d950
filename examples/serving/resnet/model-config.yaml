batchSize: 4
kiln:
  warmup: [sample.png]
