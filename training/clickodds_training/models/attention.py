"""Attention over a user's history: steps 4 and 5 of the ablation that user_item.py begins.

Shapes: H histories of N events, each with C candidates. Training has C = 1; ranking has H = 1.
"""

import torch
from torch import Tensor, nn

from clickodds.history.event_index import FIRST_FEEDBACK_SIGNAL, PRESENCE_SIGNAL
from clickodds.schema.fields import Schema
from clickodds_training.config.hyperparameters import ArchitectureConfig
from clickodds_training.models.user_item import AllFieldsMLP, UserItemModel
from clickodds_training.optim.weighted_pooling import compute_weighted_mean

_MASKED_SCORE = -1e4  # Finite, so that the softmax of an empty history is not NaN.
# Initial embeddings are small. These gains make two paths contribute from the first steps.
_SIMILARITY_GAIN, _SKIP_CONNECTION_GAIN = 4, 3


class MeanAttention(AllFieldsMLP):
    """Step 4: multi-head attention over the history, with the candidate item as the query."""

    name = "attention-mean"
    uses_history = True
    defaults = {**UserItemModel.defaults, "epochs": 12, "patience": 6}
    search_grid = {"prior": (3.0, 0.6, 0.1)}
    head_projection: Tensor

    def __init__(self, schema: Schema, config: ArchitectureConfig, target_count: int = 1) -> None:
        head_count = config.attention_heads
        attention_dim = head_count * config.head_size
        feedback_count = len(schema.required_interaction_schema.feedback)
        extra_input_size = 2 * attention_dim + head_count * feedback_count + 1
        super().__init__(schema, config, target_count, extra_input_size)
        self.head_count, self.attention_dim = head_count, attention_dim
        # [attention_dim, head_count * attention_dim]: copies a vector for each head, and zeroes
        # the other heads' dimensions. This is faster than reshaping and transposing.
        head_masks = torch.eye(head_count).repeat_interleave(config.head_size, dim=1)
        head_projection = torch.cat([*torch.diag_embed(head_masks)], dim=1)
        self.register_buffer("head_projection", head_projection, persistent=False)
        item_size = self.embedding_mask[self.item_index :].numel()
        signal_count = FIRST_FEEDBACK_SIGNAL + feedback_count
        self.item_layer = nn.Linear(item_size, 2 * attention_dim)
        self.signal_layer = nn.Linear(signal_count, attention_dim + head_count, bias=False)
        self.query = nn.Linear(item_size, 2 * attention_dim)
        # A skip connection from the feedback rates to the logit.
        self.shortcut = nn.Linear(head_count * feedback_count, target_count, bias=False)
        nn.init.zeros_(self.shortcut.weight)
        # A learned position bias. Each head starts with its own decay length, 2 to 128 events.
        decay_lengths = torch.logspace(1, 7, head_count, base=2)[:, None, None]
        positions = torch.arange(config.history_length)
        self.recency = nn.Parameter(-(positions / decay_lengths).clamp(max=8))

    def forward(  # type: ignore[override]
        self, embeddings: Tensor, history: Tensor, signals: Tensor, item_indices: Tensor
    ) -> Tensor:
        """`history` embeds the batch's unique items, and `item_indices`, [H, N], indexes it."""
        flat_indices = item_indices.flatten()
        keys, item_values = (
            projection.contiguous().index_select(0, flat_indices).view(*item_indices.shape, -1)
            for projection in self.project_keys_and_values(history)
        )
        return self.attend(embeddings[:, None], keys, item_values, signals)[0].squeeze(1)

    def project_keys_and_values(self, item_embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """Map [..., item_field_count, embedding_dim] to keys and the item term of the values."""
        projections = self.item_layer(self.mask_embeddings(item_embeddings).flatten(-2))
        keys, item_values = projections.chunk(2, dim=-1)
        return keys, item_values

    def attend(
        self, embeddings: Tensor, keys: Tensor, item_values: Tensor, signals: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return logits, [H, C] or [H, C, target_count], and weights, [H, C, head_count, N].

        Args:
            embeddings: [H, C, field_count, embedding_dim].
            keys: [H, N, attention_dim], like `item_values`.
            signals: Each event's presence, age and feedback flags, [H, N, signal_count].
        """
        attention_dim = self.attention_dim
        embeddings = self.apply_user_dropout(embeddings)
        candidates = embeddings[:, :, self.item_index :].flatten(2)
        queries, gates = self.query(candidates).chunk(2, dim=-1)
        # With its key added to its query, a candidate initially attends to similar items.
        queries = queries + _SIMILARITY_GAIN * self.item_layer(candidates)[..., :attention_dim]
        signal_weight = self.signal_layer.weight  # Slicing the output would copy it in training.
        values = torch.relu(item_values + signals @ signal_weight[:attention_dim].T)
        signal_bias = (signal_weight[attention_dim:] @ signals.mT)[:, None]  # [H, 1, heads, N]
        event_mask = signals[:, None, None, :, PRESENCE_SIGNAL]  # [H, 1, 1, N]

        score_bias = signal_bias + self.recency[:, 0] + _MASKED_SCORE * (1 - event_mask)
        head_queries = torch.unflatten(queries @ self.head_projection, 2, (self.head_count, -1))
        weights = (_multiply_per_head(head_queries, keys.mT) + score_bias).softmax(-1) * event_mask

        # [H, C, attention_dim]
        user_vector = _multiply_per_head(weights, values).flatten(2) @ self.head_projection.T
        # Each head's weighted mean of the feedback flags, scaled by the log of the event count.
        confidence = torch.log1p(event_mask.sum(-1)) / 3  # [H, 1, 1]
        feedback = confidence * (2 * signals[..., FIRST_FEEDBACK_SIGNAL:] - 1)
        feedback_rates = _multiply_per_head(weights, feedback).flatten(2)  # [H, C, heads * flags]
        confidence = confidence.expand(-1, embeddings.shape[1], -1)
        features = torch.cat([user_vector, user_vector * gates, feedback_rates, confidence], -1)
        logits = self.compute_logits(embeddings.flatten(0, 1), features.flatten(0, 1))
        logits = logits.view(*embeddings.shape[:2], *logits.shape[1:])
        skip_logits = self.squeeze_targets(self.shortcut(feedback_rates))
        return logits + _SKIP_CONNECTION_GAIN * skip_logits, weights


def _multiply_per_head(left: Tensor, right: Tensor) -> Tensor:
    """Multiply [H, C, head_count, a] by [H, a, b], with one matrix product per history."""
    return torch.unflatten(left.flatten(1, 2) @ right, 1, (-1, left.shape[2]))


class Attention(MeanAttention):
    """Step 5: pools a text field by a weighted mean, with a learned weight for each token."""

    name = "attention"
    uses_weighted_pooling = True

    def __init__(self, schema: Schema, config: ArchitectureConfig, target_count: int = 1) -> None:
        super().__init__(schema, config, target_count)
        self.embedding_dim += 1

    def mask_embeddings(self, embeddings: Tensor) -> Tensor:
        return super().mask_embeddings(compute_weighted_mean(embeddings))
