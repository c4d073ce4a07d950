# In this folder: torchkiln serve text_classifier --name sentiment
batchSize: 8
handler:
  model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
kiln:
  warmup: [long.txt, short.txt]  # Two lengths, so that the length is compiled as a variable.
