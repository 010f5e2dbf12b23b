ALTER TABLE _experiment ADD COLUMN lora_alpha integer;

-- Release 0.1 had no setting for it.
UPDATE _experiment SET lora_alpha = 2 * lora_rank;
