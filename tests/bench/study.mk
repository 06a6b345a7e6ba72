# The paper's study at small scale; docs/study.md has the method and the results. Every step resumes.
STUDY ?= runs/study
EPISODES ?= 200
STAGE_STEPS ?= 1200
TRIALS ?= 1

METHODS := vp-bbox vp-fade mp-early mp-late mp-inter
ABLATED_METHODS := vp-bbox mp-late
ROWS := $(METHODS:%=2s/%) $(ABLATED_METHODS:%=2s-noli/%) $(ABLATED_METHODS:%=1s/%) relabelled/mp-late
SHUFFLED_SUITES := object-dist-shuffle object-target-swap object-swap-shuffle object-full-shuffle

LOCATE_WEIGHT := 0
SINGLE_THREAD_PYTHON := OMP_NUM_THREADS=1 $(BIN)/python
RECORD = $(SINGLE_THREAD_PYTHON) train.py demos --suite object --every 5 --draft --workers 1 --out $(@D)
TRAIN = $(SINGLE_THREAD_PYTHON) train.py --data $(<D) --batch-size 32 --micro-batch 16 --reword False --action-floor 0.1 \
	--locate-weight $(LOCATE_WEIGHT) --out $(@D)
FULL_RUN_FLAGS = --steps $$((2 * $(STAGE_STEPS))) --method $*
SECOND_STAGE_FLAGS = $(FULL_RUN_FLAGS) --init $(STUDY)/li --skip-first-stage
EVALUATE = $(SINGLE_THREAD_PYTHON) eval_sim.py --policy $(@D) --draft --seed 1 --videos 0 --workers 1

.PHONY: study
.SECONDARY:

study: $(ROWS:%=$(STUDY)/%/evaluated)
	$(BIN)/python eval_sim.py report $(foreach row,$(ROWS),$(STUDY)/$(row)/stock $(STUDY)/$(row)/shuffled) \
		--names $(foreach row,$(ROWS),$(row) $(row)) --out $(STUDY)

$(STUDY)/data/plain/recorded: | setup
	$(RECORD) --episodes $(EPISODES) && touch $@
$(STUDY)/data/relabelled/recorded: | setup
	$(RECORD) --episodes $$((2 * $(EPISODES))) --relabel --any-target && touch $@

$(STUDY)/li/trained: $(STUDY)/data/plain/recorded
	$(TRAIN) --preset small --strategy li --steps $(STAGE_STEPS) && touch $@
$(STUDY)/2s/%/trained: $(STUDY)/data/plain/recorded $(STUDY)/li/trained
	$(TRAIN) --strategy 2s $(SECOND_STAGE_FLAGS) && touch $@
$(STUDY)/2s-noli/%/trained: $(STUDY)/data/plain/recorded $(STUDY)/li/trained
	$(TRAIN) --strategy 2s-noli $(SECOND_STAGE_FLAGS) && touch $@
$(STUDY)/1s/%/trained: $(STUDY)/data/plain/recorded
	$(TRAIN) --preset small --strategy 1s $(FULL_RUN_FLAGS) && touch $@
$(STUDY)/relabelled/%/trained: private LOCATE_WEIGHT := 0.1
$(STUDY)/relabelled/%/trained: $(STUDY)/data/relabelled/recorded
	$(TRAIN) --preset small --strategy 2s $(FULL_RUN_FLAGS) && touch $@

$(STUDY)/%/evaluated: $(STUDY)/%/trained
	$(EVALUATE) --suite object --trials $$((4 * $(TRIALS))) --out $(@D)/stock
	$(EVALUATE) --suite $(SHUFFLED_SUITES) --mode vli vi --masks both --trials $(TRIALS) --out $(@D)/shuffled
	touch $@
