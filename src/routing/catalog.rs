//! Finds the workers that can serve a request, however many workers and models a pool has.
//!
//! Workers with the same [`Abilities`] form a *class*, which keeps a ranking of its own. Most pools
//! have one class or a few, and an index leads from each model to the classes that list it. So a pick
//! for an adapter that 4 of 10,000 workers have looks at those 4, and a change in a worker's load
//! updates one ranking, even if that worker has 100 adapters.
//!
//! A request goes only to a worker that lists its model, or lists none at all. If no worker lists the
//! name, that means one of three things:
//!
//! - No worker has listed it lately. The engines may answer under any name, or load the adapter on
//!   demand, so any worker gets the request.
//! - Its last worker has left the pool. The request waits for one to come back.
//! - Its last worker has unloaded it. The request is refused.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use hashlink::LinkedHashMap;

use super::{
    needs::{Abilities, Holding, Needs, UNKNOWN_CONTEXT},
    policy::Rank,
};
use crate::protocol::{
    ids::WorkerId,
    models::{MAX_MODELS, untagged},
};

/// How long a model is remembered after its last worker has lost it, while the pool has any workers.
const REMEMBER_ABSENT_FOR: Duration = Duration::from_secs(300);

/// Identifies a class for as long as it has members.
pub(super) type ClassId = u64;

/// The workers that have the same abilities.
#[derive(Debug)]
pub(super) struct Class {
    pub abilities: Abilities,
    /// The members that can take another request, best first.
    pub ranking: BTreeMap<Rank, WorkerId>,
    members: u32,
}

/// Why no worker lists a model any more.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Absence {
    WorkerLeft,
    Unloaded,
}

#[derive(Debug)]
struct AbsentModel {
    cause: Absence,
    /// When the model is forgotten. The time starts at the first tick with workers in the pool.
    forget_at: Option<Instant>,
}

/// The classes that list one model.
#[derive(Debug)]
struct ListedModel {
    /// The name as an engine spells it, which may have Ollama's default tag.
    name: Arc<str>,
    classes: Vec<ClassId>,
}

#[derive(Debug, Default)]
pub(super) struct Catalog {
    classes: HashMap<ClassId, Class>,
    ids: HashMap<Abilities, ClassId>,
    last_id: ClassId,
    all: Vec<ClassId>,
    /// The classes that list no models.
    without_list: Vec<ClassId>,
    /// The listed models, by their names without the default tag.
    listed: HashMap<Box<str>, ListedModel>,
    /// The models that were listed lately, oldest first.
    absent: LinkedHashMap<Box<str>, AbsentModel>,
    /// How often each context length occurs among the classes and their models.
    context_lengths: BTreeMap<u32, u32>,
}

/// The rule by which one request's workers are chosen, as the pool stands.
pub(super) struct WorkerFilter<'a> {
    catalog: &'a Catalog,
    needs: &'a Needs,
    /// The model that a worker has to list. It is `None` for the usual one, and for an unknown name.
    model: Option<&'a str>,
    /// The classes that may have that model, in two lists.
    classes: [&'a [ClassId]; 2],
    min_context: u32,
    avoids_lacking: bool,
}

impl Catalog {
    pub fn class(&self, id: ClassId) -> Option<&Class> {
        self.classes.get(&id)
    }

    /// Tells whether all workers have the same abilities.
    pub fn is_uniform(&self) -> bool {
        self.all.len() <= 1
    }

    /// Adds a worker to the class with these abilities. It has no rank there yet.
    pub fn join(&mut self, abilities: Abilities) -> ClassId {
        let known = self.ids.get(&abilities).copied();
        let id = known.unwrap_or_else(|| self.add_class(abilities));
        if let Some(class) = self.classes.get_mut(&id) {
            class.members += 1;
        }
        id
    }

    /// Takes a worker that has no rank out of its class. `cause` is recorded for each model that
    /// nobody lists afterwards.
    pub fn leave(&mut self, id: ClassId, cause: Absence) {
        let Some(class) = self.classes.get_mut(&id) else {
            return;
        };
        class.members -= 1;
        if class.members == 0 {
            self.remove_class(id, cause);
        }
    }

    /// Moves a worker within its class's ranking, into it or out of it.
    pub fn rerank(&mut self, id: ClassId, worker: &WorkerId, old: Option<Rank>, new: Option<Rank>) {
        let Some(class) = self.classes.get_mut(&id) else {
            return;
        };
        if let Some(old) = old {
            class.ranking.remove(&old);
        }
        if let Some(new) = new {
            class.ranking.insert(new, worker.clone());
        }
    }

    /// Forgets the models that have been absent for long. A pool at zero keeps them, so that a request
    /// for one can start a worker.
    pub fn tick(&mut self, now: Instant) {
        let has_workers = !self.all.is_empty();
        self.absent.retain(|_, model| {
            if !has_workers {
                model.forget_at = None;
                return true;
            }
            now < *model.forget_at.get_or_insert(now + REMEMBER_ABSENT_FOR)
        });
    }

    pub fn is_listed(&self, model: &str) -> bool {
        self.listed.contains_key(untagged(model))
    }

    pub fn absence_of(&self, model: &str) -> Option<Absence> {
        Some(self.absent.get(untagged(model))?.cause)
    }

    /// Lists the names of the models that any worker lists, or did until it left the pool.
    pub fn model_names(&self) -> impl Iterator<Item = &str> {
        let absent = self.absent.iter();
        let left = absent.filter(|(_, model)| model.cause == Absence::WorkerLeft);
        let listed = self.listed.values().map(|model| &*model.name);
        listed.chain(left.map(|(name, _)| &**name))
    }

    /// Returns the needs of the queue's lane for a request. Requests whose context lengths no worker
    /// tells apart get the same lane.
    pub fn lane_of(&self, needs: &Needs) -> Needs {
        let round_down = |tokens: u32| {
            let largest_too_small = self.context_lengths.range(..tokens).next_back();
            largest_too_small.map_or(0, |(length, _)| length + 1)
        };
        Needs {
            min_context: round_down(needs.min_context),
            likely_context: if self.is_uniform() {
                0
            } else {
                round_down(needs.likely_context)
            },
            route: needs.route.filter(|_| !self.is_uniform()),
            model: needs.model.clone(),
        }
    }

    /// Returns the rule for the workers that could serve a request at all.
    pub fn able<'a>(&'a self, needs: &'a Needs) -> WorkerFilter<'a> {
        let name = needs.model.as_deref();
        let listed = name.and_then(|name| self.listed.get(untagged(name)));
        let is_known = listed.is_some() || name.is_some_and(|name| self.absence_of(name).is_some());
        let holders = listed.map_or(&[][..], |model| &model.classes);
        WorkerFilter {
            catalog: self,
            needs,
            model: name.filter(|_| is_known),
            classes: if is_known {
                [holders, &self.without_list]
            } else {
                [&self.all, &[]]
            },
            min_context: needs.min_context,
            avoids_lacking: false,
        }
    }

    /// Returns the rule for the workers that should serve a request. Of the able ones, it leaves out
    /// those that lack its route or are probably too small, provided that another is in service.
    pub fn select<'a>(&'a self, needs: &'a Needs) -> WorkerFilter<'a> {
        let mut filter = self.able(needs);
        if self.is_uniform() {
            return filter;
        }
        filter.avoids_lacking = true;
        if filter.in_service().next().is_none() {
            filter.avoids_lacking = false;
        }
        let mut largest = 0;
        for (_, holding) in filter.in_service() {
            largest = holding.context_length.max(largest);
            if largest >= needs.likely_context {
                break;
            }
        }
        filter.min_context = needs.min_context.max(needs.likely_context.min(largest));
        filter
    }

    fn add_class(&mut self, abilities: Abilities) -> ClassId {
        self.last_id += 1;
        let id = self.last_id;
        self.all.push(id);
        if abilities.models.is_empty() {
            self.without_list.push(id);
        }
        for model in abilities.models.iter() {
            let name = untagged(&model.name);
            self.absent.remove(name);
            let listed = self.listed.entry(name.into()).or_insert(ListedModel {
                name: model.name.clone(),
                classes: Vec::new(),
            });
            listed.classes.push(id);
        }
        for length in context_lengths_of(&abilities) {
            *self.context_lengths.entry(length).or_default() += 1;
        }
        self.ids.insert(abilities.clone(), id);
        let class = Class {
            abilities,
            ranking: BTreeMap::new(),
            members: 0,
        };
        self.classes.insert(id, class);
        id
    }

    fn remove_class(&mut self, id: ClassId, cause: Absence) {
        let Some(Class { abilities, .. }) = self.classes.remove(&id) else {
            return;
        };
        self.ids.remove(&abilities);
        self.all.retain(|other| *other != id);
        self.without_list.retain(|other| *other != id);
        for length in context_lengths_of(&abilities) {
            match self.context_lengths.get_mut(&length) {
                Some(count) if *count > 1 => *count -= 1,
                _ => drop(self.context_lengths.remove(&length)),
            }
        }
        for model in abilities.models.iter() {
            let name = untagged(&model.name);
            let Some(listed) = self.listed.get_mut(name) else {
                continue;
            };
            listed.classes.retain(|other| *other != id);
            if listed.classes.is_empty() {
                self.listed.remove(name);
                let forget_at = None;
                self.absent
                    .insert(name.into(), AbsentModel { cause, forget_at });
            }
        }
        while self.absent.len() > MAX_MODELS {
            self.absent.pop_front();
        }
    }
}

fn context_lengths_of(abilities: &Abilities) -> impl Iterator<Item = u32> {
    let of_models = abilities.models.iter().map(|model| model.max_model_len);
    of_models.chain([abilities.context_length]).flatten()
}

impl<'a> WorkerFilter<'a> {
    /// Tells how a class has the request's model, if the request may go there.
    pub fn admit(&self, class: ClassId) -> Option<Holding> {
        self.admit_class(self.catalog.class(class)?)
    }

    /// Lists the classes that the request may go to. `offset` decides with which one the list starts.
    pub fn classes_from(&self, offset: u64) -> impl Iterator<Item = (&'a Class, Holding)> {
        let [first, second] = self.classes;
        let (skipped, rest) = first.split_at((offset % first.len().max(1) as u64) as usize);
        rest.iter().chain(skipped).chain(second).filter_map(|&id| {
            let class = self.catalog.class(id)?;
            Some((class, self.admit_class(class)?))
        })
    }

    /// Tells whether a worker that the request may go to has a free slot.
    pub fn has_free_slot(&self) -> bool {
        let mut best_ranks = self
            .in_service()
            .filter_map(|(class, _)| class.ranking.keys().next());
        best_ranks.any(|rank| *rank < Rank::FIRST_FULL)
    }

    /// Returns the largest context length that any of the workers has stated.
    pub fn largest_known_context(&self) -> Option<u32> {
        let lengths = self
            .classes_from(0)
            .map(|(_, holding)| holding.context_length);
        lengths.filter(|&length| length != UNKNOWN_CONTEXT).max()
    }

    /// Lists the classes that the request may go to, and in which a worker can take a request.
    pub fn in_service(&self) -> impl Iterator<Item = (&'a Class, Holding)> {
        let classes = self.classes_from(0);
        classes.filter(|(class, _)| !class.ranking.is_empty())
    }

    fn admit_class(&self, class: &Class) -> Option<Holding> {
        let abilities = &class.abilities;
        let holding = abilities.holding(self.model)?;
        let is_avoided = self.avoids_lacking && abilities.is_lacking(self.needs);
        (holding.context_length >= self.min_context && !is_avoided).then_some(holding)
    }
}
