"""PPO on Gymnasium's CartPole, with an actor engine and a critic engine in a loop of our own."""

import argparse
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from maxengine import Engine

ENVS, HORIZON, EPOCHS, MINIBATCHES = 16, 128, 10, 8
DISCOUNT, GAE_LAMBDA, CLIP = 0.99, 0.95, 0.2
Batch = dict[str, Any]


def mlp(outputs: int, rngs: nnx.Rngs) -> nnx.Module:
    last = nnx.Linear(64, outputs, kernel_init=nnx.initializers.zeros, rngs=rngs)
    hidden = nnx.Linear(4, 64, rngs=rngs), jnp.tanh, nnx.Linear(64, 64, rngs=rngs), jnp.tanh
    return nnx.Sequential(*hidden, last)


def logprob(policy: Any, observation: Array, action: Array) -> Array:
    return -optax.softmax_cross_entropy_with_integer_labels(policy(observation), action)


def actor_loss(policy: Any, batch: Batch) -> Array:
    ratio = jnp.exp(logprob(policy, batch["observation"], batch["action"]) - batch["logprob"])
    gain = batch["advantage"]
    return -jnp.minimum(ratio * gain, ratio.clip(1 - CLIP, 1 + CLIP) * gain).mean()


def critic_loss(value: Any, batch: Batch) -> Array:
    return jnp.mean((value(batch["observation"])[:, 0] - batch["return"]) ** 2)


@jax.jit
def act(policy: Any, observation: np.ndarray, key: Array) -> Array:
    return jax.random.categorical(key, policy(observation))


@nnx.jit
def learn(actor: Engine, critic: Engine, rollout: Batch, key: Array) -> Array:
    """Takes all minibatch steps on a rollout in one program. Returns how many were skipped."""
    values, next_values = (critic.model(rollout[k])[..., 0] for k in ("observation", "next"))
    errors = rollout["reward"] + DISCOUNT * next_values * ~rollout["terminated"] - values

    def discount(later: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        advantage = now[0] + DISCOUNT * GAE_LAMBDA * ~now[1] * later
        return advantage, advantage

    _, advantages = jax.lax.scan(
        discount, jnp.zeros(ENVS), (errors, rollout["ended"]), reverse=True
    )
    samples = {
        "observation": rollout["observation"],
        "action": rollout["action"],
        "logprob": logprob(actor.model, rollout["observation"], rollout["action"]),
        "advantage": (advantages - advantages.mean()) / (advantages.std() + 1e-8),
        "return": advantages + values,
    }
    shuffle = jax.vmap(lambda key: jax.random.permutation(key, ENVS * HORIZON))
    order = shuffle(jax.random.split(key, EPOCHS)).reshape(EPOCHS * MINIBATCHES, -1)
    minibatches = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[order], samples)

    @nnx.scan
    def take_steps(engines: tuple[Engine, Engine], batch: Batch) -> tuple[Any, Array]:
        return engines, jnp.stack([engine.train_step(batch).skipped for engine in engines])

    return take_steps((actor, critic), minibatches)[1].sum()


def collect(
    envs: Any, policy: Any, observation: np.ndarray, key: Array
) -> tuple[Batch, np.ndarray]:
    """Returns a rollout, as [time, env], and the observation that follows it."""
    steps = []
    for step_key in jax.random.split(key, HORIZON):
        action = np.asarray(act(policy, observation, step_key))
        following, reward, terminated, truncated, info = envs.step(action)
        ended, reached = terminated | truncated, following.copy()
        for index in np.flatnonzero(ended):  # `following` is already the next episode's.
            reached[index] = info["final_obs"][index]
        step = {"observation": observation, "action": action, "next": reached}
        steps.append(step | {"reward": reward / 10, "terminated": terminated, "ended": ended})
        observation = following
    return {name: np.stack([step[name] for step in steps]) for name in steps[0]}, observation


def mean_return(policy: Any, episodes: int = 100) -> float:
    """Plays new episodes with the sampling policy."""
    envs, rngs = gymnasium.make_vec("CartPole-v1", episodes), nnx.Rngs(1000)
    observation, playing, total = envs.reset(seed=1000)[0], np.ones(episodes, bool), 0.0
    while playing.any():
        action = np.asarray(act(policy, observation, rngs()))
        observation, reward, terminated, truncated, _ = envs.step(action)
        total += reward[playing].sum()
        playing &= ~(terminated | truncated)
    return total / episodes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    rngs = nnx.Rngs(args.seed)
    tx = optax.adam(optax.linear_schedule(1e-3, 0, args.rollouts * EPOCHS * MINIBATCHES))
    actor = Engine(mlp(2, rngs), tx, actor_loss, clip_norm=0.5)
    critic = Engine(mlp(1, rngs), tx, critic_loss, clip_norm=0.5)
    same_step = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
    envs = gymnasium.make_vec("CartPole-v1", ENVS, "sync", same_step)
    observation = envs.reset(seed=args.seed)[0]

    print(f"Mean return before: {mean_return(actor.model):.1f}")
    for count in range(1, args.rollouts + 1):
        rollout, observation = collect(envs, actor.model, observation, rngs())
        skipped = learn(actor, critic, rollout, rngs())
        if count % 10 == 0:
            print(f"Rollout {count}: {rollout['terminated'].sum()} falls, {skipped} skipped steps")
    print(f"Mean return after: {mean_return(actor.model):.1f} (475 counts as solved)")


if __name__ == "__main__":
    main()
