"""The TBSG encoder: node features (Eq. 7, 8), attention (Eq. 10 to 12), GCN (Eq. 13) and readout.

It works on the constructor's blocks. Nodes of different clips share a block but no edge, so they never mix.

The paper has one kind of edge, so "cup on box" and "box on cup" are the same graph. In the directed form, a node
gathers over its subject edges and its object edges separately, and the two results have their own weights.
"""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tbsg.config import GraphConfig
from tbsg.model.layers import MASKED, Dense
from tbsg_runtime.core.spec import GraphSpec
from tbsg_runtime.scene.constructor import Layout

BOX_WIDTH = 32


def edge_attention(objects: Tensor, relations: Tensor, edges: Tensor, duration_weight: Tensor) -> Tensor:
    """Each object attends to the relations it takes part in (Eq. 10). An object with no edge gets zeros.

    objects [blocks, O, D], relations [blocks, R, D], edges and duration_weight [blocks, O, R] -> [blocks, O, D]
    """
    logits = (objects @ relations.transpose(1, 2)).float() / math.sqrt(int(objects.shape[-1]))
    weights = (logits + (duration_weight + (1 - edges) * MASKED)).softmax(-1) * edges
    return weights.to(relations.dtype) @ relations


def normalised_adjacency(edges: Tensor, duration_weight: Tensor) -> Tensor:
    """D^-1/2 (A' + I) D^-1/2 over objects then relations, where A' is the edges times their weights (Eq. 13).

    edges and duration_weight [blocks, O, R] -> [blocks, O + R, O + R]
    Directed, they are [blocks, O, 2, R] -> [blocks, O + R, 2, O + R], and the loops count as subject edges.
    """
    objects, relations = int(edges.shape[1]), int(edges.shape[-1])
    weighted, nodes = edges * duration_weight, torch.arange(objects + relations, device=edges.device)
    loops = (nodes[:, None] == nodes).float()
    if edges.ndim == 3:
        upper = F.pad(weighted, (objects, 0, 0, relations))
        adjacency = upper + upper.transpose(1, 2) + loops
        root_degree = adjacency.sum(-1, keepdim=True).sqrt()
        return adjacency / (root_degree * root_degree.transpose(1, 2))
    # This transpose is slow on a CPU, so it comes before the padding. Given a second, ONNX Runtime would move it after.
    upper = F.pad(weighted, (objects, 0, 0, 0, 0, relations))
    lower = F.pad(weighted.transpose(1, 3), (0, relations, 0, 0, objects, 0))
    adjacency = upper + lower + torch.stack([loops, 0 * loops], 1)
    root_degree = adjacency.sum((2, 3), keepdim=True).sqrt()
    return adjacency / (root_degree * root_degree.reshape(-1, 1, 1, objects + relations))


class NodeFeatures(nn.Module):
    """Eq. 7 or 8. Projecting the parts, joining them and projecting again is one linear map of each part, summed."""

    def __init__(self, kind: str, spec: GraphSpec, text_width: int, width: int) -> None:
        super().__init__()
        self.kind = kind
        self.label = Dense(text_width, width, gain=math.sqrt(text_width))  # label embeddings have unit length
        widths = {name: size for name, size in spec.features.items() if name.startswith(kind)}
        self.box = Dense(4, BOX_WIDTH) if "object_box" in widths else None
        self.parts = nn.ModuleDict(
            {
                name: Dense(BOX_WIDTH if name == "object_box" else size, width, bias=False)
                for name, size in widths.items()
            }
        )

    def forward(self, inputs: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
        nodes = F.embedding(inputs[f"{self.kind}_label"], self.label(inputs["labels"].to(dtype)))
        detections = None
        for name, project in self.parts.items():
            values = inputs[name].to(dtype)
            if name == "object_box" and self.box:
                values = F.relu(self.box(values))
            detections = project(values) if detections is None else detections + project(values)
        if detections is None:
            return nodes
        # Projected first and gathered second, so that nothing wide is ever padded or copied.
        frames = F.embedding(inputs[f"{self.kind}_rows"], detections)
        return nodes + (frames * inputs[f"{self.kind}_weights"].to(frames.dtype)[..., None]).sum(2)


class AttentionLayer(nn.Module):
    def __init__(self, width: int, directed: bool) -> None:
        super().__init__()
        self.width = width
        self.objects = Dense(width, (1 + directed) * width, bias=False)
        self.relations = Dense(width, width, bias=False)
        self.roles = Dense(2 * width, width, bias=False, gain=math.sqrt(3)) if directed else None
        self.norm = nn.LayerNorm(width)

    def forward(self, objects: Tensor, relations: Tensor, real: list[Tensor], edges: Tensor, weight: Tensor) -> Tensor:
        queries, keys = self.objects(objects, real[0]), self.relations(relations, real[1])
        if self.roles is None:
            return self.norm(objects + edge_attention(queries, keys, edges, weight))
        count = int(objects.shape[1])
        queries, edges = queries.reshape(-1, 2 * count, self.width), edges.reshape(-1, 2 * count, int(keys.shape[1]))
        by_role = edge_attention(queries, keys, edges, weight).reshape(-1, count, 2 * self.width)
        return self.norm(objects + self.roles(by_role, real[0]))


class SceneEncoder(nn.Module):
    def __init__(self, config: GraphConfig, spec: GraphSpec, text_width: int) -> None:
        super().__init__()
        self.order, self.width, self.directed = config.order, config.width, config.directed
        self.clips_per_block = Layout.packed(spec.rules).clips
        self.objects = NodeFeatures("object", spec, text_width, config.width)
        self.relations = NodeFeatures("relation", spec, text_width, config.width)
        self.attention = nn.ModuleList(
            AttentionLayer(self.width, self.directed) for _ in range(config.attention_layers)
        )
        roles = 1 + self.directed
        self.gcn = nn.ModuleList(
            Dense(roles * self.width, self.width, bias=False, gain=math.sqrt(6 * roles))
            for _ in range(config.gcn_layers)
        )
        self.sensitivity = nn.Parameter(torch.tensor(0.1))  # lambda
        self.dtype = torch.float32

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """The constructor's blocks, the label embeddings and the node features -> [clips, 2 * width]"""
        objects, relations = self.objects(inputs, self.dtype), self.relations(inputs, self.dtype)
        sizes = [int(objects.shape[1]), int(relations.shape[1])]
        real = [inputs["object_clip"] > 0, inputs["relation_clip"] > 0]
        slots = torch.arange(1, sizes[0] + 1, dtype=torch.int32, device=objects.device)[:, None]
        ends = inputs["relation_ends"].transpose(1, 2)
        if self.directed:
            edges = (ends[:, None] == slots[..., None]).float()
        else:
            subject, target = ends.split(1, 1)
            edges = ((subject == slots) | (target == slots)).float()
        # In FP32 always: with the paper's T_max this term is within 1e-4 of 1, which FP16 cannot tell from 1.
        duration_weight = torch.exp(self.sensitivity * inputs["relation_span"])[:, None]

        def attend(objects: Tensor, relations: Tensor) -> list[Tensor]:
            for layer in self.attention:
                objects = layer(objects, relations, real, edges, duration_weight)
            return [objects, relations]

        def convolve(objects: Tensor, relations: Tensor) -> list[Tensor]:
            if not len(self.gcn):
                return [objects, relations]
            nodes, real_nodes, count = torch.cat([objects, relations], 1), torch.cat(real, 1), sum(sizes)
            weight = duration_weight[:, None] if self.directed else duration_weight
            adjacency = normalised_adjacency(edges, weight).to(nodes.dtype)
            for layer in self.gcn:
                if self.directed:
                    by_role = adjacency.reshape(-1, 2 * count, count) @ nodes
                    nodes = F.relu(layer(by_role.reshape(-1, count, 2 * self.width), real_nodes))
                else:
                    nodes = F.relu(adjacency @ layer(nodes, real_nodes))
            return list(nodes.split(sizes, 1))

        if self.order == "attention-first":
            nodes = convolve(*attend(objects, relations))
        elif self.order == "gcn-first":
            nodes = attend(*convolve(objects, relations))
        else:
            nodes = [a + b for a, b in zip(attend(objects, relations), convolve(objects, relations), strict=True)]
        means = [self._mean(nodes[0], inputs["object_clip"]), self._mean(nodes[1], inputs["relation_clip"])]
        return F.embedding(inputs["clip_index"], torch.cat(means, -1).reshape(-1, 2 * self.width))

    def _mean(self, nodes: Tensor, clip: Tensor) -> Tensor:
        """The mean of each clip's nodes, or zeros. nodes [blocks, N, D], clip [blocks, N] -> [blocks, clips, D]"""
        places = torch.arange(1, self.clips_per_block + 1, dtype=torch.int32, device=nodes.device)[:, None]
        members = (clip[:, None] == places).float()
        return (members / members.sum(-1, keepdim=True).clamp(min=1)).to(nodes.dtype) @ nodes
