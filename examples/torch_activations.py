"""PCA of a module's activations, one batch at a time, and the result as a layer. Needs PyTorch."""

import torch

from pca_gpu import PCA

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Sequential(torch.nn.Linear(16, 128), torch.nn.GELU(), torch.nn.Linear(128, 10)).to(device)
tokens = torch.randn(256, 32, 16, device=device)  # sequences, positions, channels

pca = PCA(n_components=0.95)


def collect(module, inputs, activations):
    pca.partial_fit(activations.flatten(0, -2))


with model[1].register_forward_hook(collect), torch.no_grad(), torch.autocast(device, torch.bfloat16):
    for batch in tokens.split(32):
        model(batch)
print(f"{pca.n_components_} of 128 directions hold 95% of the variance of {pca.n_samples_:,} activations")

weight, bias = pca.as_linear()
projection = torch.nn.Linear(128, pca.n_components_, device=device)
projection.load_state_dict({"weight": torch.from_numpy(weight), "bias": torch.from_numpy(bias)})

activations = model[:2](tokens[0])
gap = (projection(activations) - pca.transform(activations)).abs().max()
print(f"The layer and transform differ by at most {gap:.0e}")
