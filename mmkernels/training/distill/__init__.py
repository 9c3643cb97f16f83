"""Trains a merged model to answer as the unmerged one does, without labels."""

from mmkernels.training.distill.answerer import Answerer
from mmkernels.training.distill.questions import Question
from mmkernels.training.distill.teacher import Teacher
from mmkernels.training.distill.trainer import fit

__all__ = ["Answerer", "Question", "Teacher", "fit"]
