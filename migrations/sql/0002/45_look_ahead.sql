-- Whether a claimed group is for the step after the one that is being saved.
ALTER TABLE _groups ADD COLUMN claimed_ahead boolean NOT NULL DEFAULT false;
