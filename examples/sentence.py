"""Finds the words that a text model's answer rests on: python sentence.py MODEL SENTENCE"""

import sys

import fastrob as fr

name, sentence = sys.argv[1:]  # such as distilbert/distilbert-base-uncased-finetuned-sst-2-english
clf = fr.text_classifier(name)
explanation = fr.explain(clf, [sentence])
explanation.plot().savefig("explanation.png")
print(explanation.title(0), explanation.top(3)[0])
