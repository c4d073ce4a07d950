"""Pretrained ResNet-18, compiled: `torchkiln serve examples/serving/resnet/handler.py --name resnet`"""

import timm

from torchkiln.serving import Context, ImageClassifier


class ResNet(ImageClassifier):
    def initialize(self, context: Context) -> None:
        self.model = timm.create_model("resnet18.a1_in1k", pretrained=True)
        super().initialize(context)
        names = timm.data.ImageNetInfo()
        self.mapping = {str(index): names.index_to_description(index) for index in range(1000)}
