//! The device mesh: which rank does what. Ranks are numbered with the tensor-parallel axis fastest, then Ulysses, ring and
//! guidance (CFG).

use rillet_abi::{self as abi, Divisible};
use rillet_base::{Group, Heads, Map, Result, bail, ensure};
use std::cmp::Reverse;
use std::ops::Range;

/// The options of loading that give each axis's ranks.
const AXES: [&str; 4] = ["tensor_ranks", "ulysses_ranks", "ring_ranks", "guidance_ranks"];
/// Unless the user chooses, heads may be this uneven before another layout is taken.
const TOLERABLE_WASTE: f64 = 0.15;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layout {
    rank: usize,
    degrees: [usize; 4],
    split_experts: bool,
    split_weights: bool,
}

/// The degrees of parallelism that the user has fixed. The core chooses the rest.
#[derive(Clone, Copy, Default)]
pub struct ParallelConfig {
    degrees: [Option<usize>; 4],
    split_experts: bool,
    split_weights: bool,
}

impl ParallelConfig {
    pub fn of(options: &Map) -> Self {
        Self {
            degrees: AXES.map(|name| options.count(name)),
            split_experts: options.flag("split_experts"),
            split_weights: options.flag("split_weights"),
        }
    }

    pub fn ask_for_several(&self) -> bool {
        self.degrees.iter().any(|degree| *degree > Some(1)) || self.split_experts || self.split_weights
    }
}

fn spell(degrees: impl IntoIterator<Item = Option<usize>>) -> String {
    AXES.iter()
        .zip(degrees)
        .filter_map(|(name, degree)| Some(format!("{name}={}", degree?)))
        .collect::<Vec<_>>()
        .join(" ")
}

/// The query heads of each rank of an Ulysses group within each tensor rank.
fn heads_by_rank(model: &Divisible, [tensor, ulysses, ..]: [usize; 4]) -> impl Iterator<Item = usize> {
    let counts = [model.heads, model.key_heads];
    (0..tensor * ulysses).map(move |rank| {
        Heads::share(Heads::share(counts, tensor, rank / ulysses).counts(), ulysses, rank % ulysses).queries.len()
    })
}

/// The share of the ranks' time in attention that is spent idle.
fn waste(model: &Divisible, degrees: [usize; 4]) -> f64 {
    if model.heads == 0 {
        return 0.0;
    }
    1.0 - model.heads as f64 / (heads_by_rank(model, degrees).max().unwrap_or(1) * degrees[0] * degrees[1]) as f64
}

impl Layout {
    pub const ALONE: Self = Self { rank: 0, degrees: [1; 4], split_experts: false, split_weights: false };

    /// Chooses the best layout that the model and the user's config allow. It also gives any warning.
    pub fn choose(
        [rank, count]: [usize; 2],
        config: ParallelConfig,
        model: &Divisible,
    ) -> Result<(Self, Option<String>)> {
        let ParallelConfig { split_experts, split_weights, .. } = config;
        let Divisible { heads, key_heads, experts, .. } = *model;
        ensure!(heads.is_multiple_of(key_heads), InvalidArgument, "{heads} heads cannot share {key_heads} key heads");
        ensure!(
            !split_experts || experts >= count,
            InvalidArgument,
            "`split_experts` needs an expert for each of {count} ranks; the model has {experts}"
        );
        ensure!(!split_weights || model.splits_weights != 0, InvalidArgument, "this family has no `split_weights`");
        ensure!(!(split_weights && split_experts), InvalidArgument, "`split_weights` cannot go with `split_experts`");
        let divisors = |whole: usize| (1..=whole).filter(move |part| whole.is_multiple_of(*part));
        let every = divisors(count).flat_map(|t| {
            divisors(count / t).flat_map(move |u| divisors(count / t / u).map(move |r| [t, u, r, count / t / u / r]))
        });
        let works = |degrees @ [tensor, ulysses, ring, guidance]: &[usize; 4]| {
            *tensor <= model.tensor_ranks.max(1)
                && *guidance <= model.branches.max(1)
                && if heads == 0 { ulysses * ring == 1 } else { heads_by_rank(model, *degrees).all(|heads| heads > 0) }
                && (!split_weights || ulysses * ring > 1)
        };
        let mut possible: Vec<_> = every.filter(works).collect();
        possible.sort_by_key(|degrees @ [tensor, _, ring, guidance]| {
            let tensor = if model.prefers_tensor_ranks != 0 { count - tensor } else { *tensor };
            (
                waste(model, *degrees) > TOLERABLE_WASTE,
                *guidance > model.usual_branches.max(1),
                tensor,
                Reverse(*guidance),
                *ring,
            )
        });
        let allowed = |degrees: &&[usize; 4]| {
            degrees.iter().zip(config.degrees).all(|(degree, chosen)| chosen.is_none_or(|chosen| chosen == *degree))
        };
        let Some(&degrees) = possible.iter().find(allowed) else {
            if possible.is_empty() && split_weights {
                bail!(InvalidArgument, "`split_weights` needs two or more `ulysses_ranks` or `ring_ranks`");
            }
            ensure!(!possible.is_empty(), InvalidArgument, "this model cannot be split among {count} ranks");
            let listed: Vec<_> = possible
                .iter()
                .map(|degrees| spell(degrees.map(|degree| Some(degree).filter(|degree| *degree > 1 || count == 1))))
                .collect();
            bail!(
                InvalidArgument,
                "{} cannot work for this model with `ranks` at {count}; these can: {}",
                spell(config.degrees),
                listed.join("; ")
            );
        };
        let (idle, ranks) = (waste(model, degrees), degrees[0] * degrees[1]);
        let warning = (idle > 0.0).then(|| {
            format!(
                "{heads} heads are padded to go on {ranks} ranks, which wastes {:.0}% of attention's time",
                100.0 * idle
            )
        });
        Ok((Self { rank, degrees, split_experts, split_weights }, warning))
    }

    /// The ranks that differ from this one only along these axes.
    fn group(&self, axes: Range<usize>) -> Group {
        let [stride, count] = [0..axes.start, axes].map(|axes| self.degrees[axes].iter().product::<usize>());
        let index = self.rank / stride % count;
        Group { index, count, first: self.rank - index * stride, stride }
    }

    pub fn all(&self) -> Group {
        self.group(0..4)
    }

    pub fn ulysses(&self) -> Group {
        self.group(1..2)
    }

    pub fn ring(&self) -> Group {
        self.group(2..3)
    }

    pub fn sequence(&self) -> Group {
        self.group(1..3)
    }

    /// The members of `sequence` that are at this place of the ring.
    pub fn block(&self, place: usize) -> Range<usize> {
        place * self.degrees[1]..(place + 1) * self.degrees[1]
    }

    pub fn splits_weights(&self) -> bool {
        self.split_weights
    }

    pub fn to_abi(self) -> abi::RanksLayout {
        abi::RanksLayout {
            size: size_of::<abi::RanksLayout>(),
            all: self.all(),
            tensor: self.group(0..1),
            sequence: self.sequence(),
            ulysses: self.ulysses(),
            guidance: self.group(3..4),
            replicas: self.group(1..4),
            split_experts: self.split_experts.into(),
            split_weights: self.split_weights.into(),
        }
    }

    /// The options of loading, with the ranks of each axis.
    pub fn in_force(&self, options: Map) -> Map {
        AXES.iter().zip(self.degrees).fold(options, |options, (name, degree)| options.with(name, degree))
    }

    /// Which share of an object's state is this rank's. Saved state holds these words.
    pub fn share(&self) -> String {
        let split = AXES.iter().zip(self.degrees).filter(|(_, degree)| *degree > 1);
        let axes: Vec<String> = split.map(|(name, degree)| format!("{name}={degree}")).collect();
        if axes.is_empty() { "one rank".into() } else { format!("rank {} of {}", self.rank, axes.join(", ")) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_model_gets_a_sensible_layout() {
        let ungrouped = Divisible { heads: 24, key_heads: 24, branches: 2, ..Default::default() };
        let grouped = Divisible {
            heads: 28,
            key_heads: 4,
            tensor_ranks: 148,
            branches: 3,
            usual_branches: 2,
            ..Default::default()
        };
        let tensor_first = Divisible { heads: 32, key_heads: 8, tensor_ranks: 24, prefers_tensor_ranks: 1, ..grouped };
        let usual = |model, count| Layout::choose([0, count], ParallelConfig::default(), &model).unwrap().0.degrees;
        assert_eq!([4, 5, 8].map(|count| usual(ungrouped, count)), [[1, 4, 1, 1], [1, 5, 1, 1], [1, 8, 1, 1]]);
        assert_eq!([2, 3, 8].map(|count| usual(grouped, count)), [[1, 1, 1, 2], [1, 1, 3, 1], [1, 4, 1, 2]]);
        assert_eq!([2, 8].map(|count| usual(tensor_first, count)), [[2, 1, 1, 1], [8, 1, 1, 1]]);
    }

    #[test]
    fn a_model_with_no_heads_keeps_its_tokens_whole() {
        let model = Divisible { branches: 2, ..Default::default() };
        let choose =
            |count| Layout::choose([0, count], ParallelConfig::default(), &model).map(|(layout, _)| layout.degrees);
        assert_eq!(choose(2).unwrap(), [1, 1, 1, 2]);
        assert!(choose(3).unwrap_err().message.contains("cannot be split among 3"));
    }

    #[test]
    fn ulysses_has_neighbours_and_a_ring_every_other_rank() {
        let layout = Layout { rank: 3, degrees: [1, 2, 2, 1], ..Layout::ALONE };
        assert_eq!(layout.ulysses(), Group { index: 1, count: 2, first: 2, stride: 1 });
        assert_eq!(layout.ring(), Group { index: 1, count: 2, first: 1, stride: 2 });
    }
}
