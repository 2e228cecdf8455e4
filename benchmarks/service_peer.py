"""The baseline for the service benchmark: FastAPI routes around implicit's ALS, as `def` and as `async def`."""

import gc

from fastapi import FastAPI
from implicit.als import AlternatingLeastSquares

from benchmarks.als import CONFIDENCE, FACTOR_COUNT, REGULARIZATION
from benchmarks.matrices import DATASET_PATHS, read_interaction_matrix


def create_app():
    """Fit ALS on Gowalla, and return the application that serves it."""
    interactions = read_interaction_matrix(DATASET_PATHS["gowalla"])
    # More iterations would not change the cost of a request.
    model = AlternatingLeastSquares(
        FACTOR_COUNT, REGULARIZATION, CONFIDENCE, iterations=2, num_threads=1, random_state=0
    )
    model.fit(interactions, show_progress=False)
    app = FastAPI()

    @app.get("/def/users/{user}/recommendations")
    def recommend_in_thread_pool(user: int, n: int = 10) -> dict[str, list[dict[str, int | float]]]:
        items, scores = model.recommend(user, interactions[user], N=n)
        scored_items = zip(items.tolist(), scores.tolist(), strict=True)
        return {"items": [{"item": item, "score": score} for item, score in scored_items]}

    @app.get("/async/users/{user}/recommendations")
    async def recommend_on_event_loop(user: int, n: int = 10) -> dict[str, list[dict[str, int | float]]]:
        return recommend_in_thread_pool(user, n)

    gc.freeze()  # Limner's workers do the same.
    return app
