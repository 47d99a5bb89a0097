"""The private names of other libraries that the runtime relies on, by what has them: "module" or "module:Class".

A renamed method that we override would simply never be called again, and most of the attributes are read with a
default. So a test checks that each name here exists upstream, and that the runtime uses none that is missing here.
torch's private names are in `utils.torch_compat`.
"""

TRANSFORMERS = {
    "transformers:Trainer": (
        # Overridden.
        "_clip_grad_norm",
        "_finalize_training",
        "_get_grad_norm",
        "_get_num_items_in_batch",
        "_inner_training_loop",
        "_load_best_model",
        "_load_from_checkpoint",
        "_load_optimizer_and_scheduler",
        "_load_scaler",
        "_maybe_log_save_evaluate",
        "_move_model_to_device",
        "_save_optimizer_and_scheduler",
        "_save_rng_state",
        "_track_num_input_tokens",
        "_wrap_model",
        # Called or read.
        "_globalstep_last_logged",
        "_prepare_input",
        "_prepare_inputs",
        "_set_signature_columns_if_needed",
        "_signature_columns",
        "_tr_loss",
    ),
    # The rest is for loading and exporting, in `checkpoint`.
    "transformers:PreTrainedModel": (
        "_auto_class",
        "_from_config",
        "_is_hf_initialized",
        "_keys_to_ignore_on_load_missing",
        "_keys_to_ignore_on_load_unexpected",
        "_keys_to_ignore_on_save",
    ),
    "transformers.conversion_mapping": ("get_model_conversion_mapping",),
    "transformers.core_model_loading": (
        "WeightConverter",
        "WeightRenaming",
        "rename_source_key",
        "revert_weight_conversion",
        "_weight_conversions",  # It sets this on a model.
    ),
}
# Read where it exists. Transformers 5.27 has dropped a config's commit, so `weights=` then takes the hub's newest.
ONLY_IN_SOME_RELEASES = ("_commit_hash",)

ACCELERATE = {
    "torch.amp:GradScaler": ("_growth_tracker",),  # A key of the state that Accelerate saves.
    "accelerate:Accelerator": (
        "_is_accelerate_prepared",
        "_models",
        "_optimizers",
        "native_amp",
        "scaler",
        "prepare_model",
    ),
}

TRL = {
    **{f"trl.trainer.{name}_trainer": ("create_model_from_path", "get_peft_model") for name in ("sft", "dpo", "grpo")},
    "trl.kernels.chunked_logprob": ("_addmm_fp32", "_use_triton"),
    "trl.trainer.utils": ("_ChunkedLogProbFunction",),
    "trl:SFTTrainer": ("_metrics", "_total_train_tokens"),
    "trl:DPOTrainer": ("_compute_loss", "_metrics", "_precompute_ref_logps", "_total_train_tokens"),
    "trl:GRPOTrainer": ("_get_per_token_logps_and_entropies", "_tokenize_prompts"),
}

DIFFUSERS = {"diffusers:ModelMixin": ("_fix_state_dict_keys_on_load",)}

PEFT = {
    "transformers.integrations.peft:PeftAdapterMixin": ("_hf_peft_config_loaded",),
    "peft.tuners.tuners_utils:BaseTunerLayer": ("adapter_layer_names", "other_param_names"),
    "peft.tuners.lora:LoraLayer": ("reset_lora_parameters",),
}

LIGHTNING = {
    "lightning.fabric.utilities.device_dtype_mixin": ("_update_properties",),
    "lightning.pytorch.core.optimizer": ("_MockOptimizer",),
    "lightning.pytorch.core.optimizer:LightningOptimizer": ("_optimizer",),
    "lightning.pytorch.strategies.strategy": ("_ForwardRedirection",),
    "lightning.pytorch.strategies:DDPStrategy": (
        "_forward_redirection",
        "_layer_sync",
        "_precision_plugin",
        "model_to_device",
    ),
    "lightning.pytorch:LightningModule": ("_on_before_batch_transfer",),
    "lightning.pytorch.loops.fit_loop:_FitLoop": ("_data_source",),
    "lightning.pytorch.loops.evaluation_loop:_EvaluationLoop": ("_data_source",),
    "lightning.pytorch.loops.prediction_loop:_PredictionLoop": ("_data_source",),
}
