"""DeepFM (Guo et al. 2017): a factorization machine and an MLP with shared embeddings."""

from torch import Tensor, nn

from clickodds.schema.fields import Schema
from clickodds_training.config.hyperparameters import ArchitectureConfig
from clickodds_training.models.base import Model, build_hidden_layers
from clickodds_training.models.fm import compute_fm_logits
from clickodds_training.models.fnn import FNN


class DeepFM(Model):
    name = "deepfm"
    defaults = {"activation": "relu", "hidden": (128, 64)}
    variants, search_grid = FNN.variants, FNN.search_grid

    def __init__(self, schema: Schema, config: ArchitectureConfig) -> None:
        super().__init__(schema, config)
        self.hidden = build_hidden_layers(self.field_count * self.embedding_dim, config)
        self.output = nn.Linear(config.hidden[-1], 1, bias=False)

    def forward(self, embeddings: Tensor) -> Tensor:
        deep_logits: Tensor = self.output(self.hidden(embeddings.flatten(1)))  # [batch_size, 1]
        return self.bias + compute_fm_logits(embeddings) + deep_logits.squeeze(1)

    def initialize_from_fm(
        self, embedding_table: Tensor, sample_embeddings: Tensor, norm_ratios: Tensor
    ) -> None:
        self.output.weight.zero_()
