"""Explains what a pretrained network sees in a photo: python photo.py MODEL PHOTO"""

import sys

import fastrob as fr

name, photo = sys.argv[1:]  # such as timm/mobilenetv3_small_100.lamb_in1k and cat.jpg
clf = fr.image_classifier(name)
explanation = fr.explain(clf, [photo], budget=300)
explanation.plot().savefig("explanation.png")
print(explanation.title(0))
